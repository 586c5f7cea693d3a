"""Runs child processes within a deadline, and ends them and whatever they started."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from .events import JOB_FILE, Events

ROOT = Path(__file__).resolve().parents[2]
_OUTPUT_LINES = 15
# By default TRL and vLLM post usage statistics, and vLLM looks up its address and fetches kernels.
_NO_CONTACT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "FLASHINFER_CUBINS_REPOSITORY": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

Status = Literal["done", "failed", "missing", "cut off", "not run"]


@dataclass
class Outcome:
    status: Status = "not run"
    error: str = ""
    events: list[dict[str, Any]] = field(default_factory=list)

    def all(self, kind: str) -> list[dict[str, Any]]:
        matching = (event for event in self.events if event["kind"] == kind)
        return [{key: value for key, value in event.items() if key != "kind"} for event in matching]

    def last(self, kind: str) -> dict[str, Any]:
        events = self.all(kind)
        return events[-1] if events else {}


class Children:
    """No child runs past `total_s` from now, or for longer than `limit_s`, so one that hangs leaves time for others."""

    def __init__(self, total_s: float, limit_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._deadline = clock() + total_s
        self._limit_s = limit_s

    def stop(self) -> None:
        """Move the deadline to now. A signal handler may call this."""
        self._deadline = self._clock()

    def run_module(self, python: str, module: str, job: dict[str, Any], env: dict[str, str]) -> Outcome:
        """Run a module of this package whose `main` is given to `run_job`."""

        def command(folder: Path) -> list[str]:
            (folder / JOB_FILE).write_text(json.dumps(job), encoding="utf-8")
            return [python, "-m", f"benchmarks.gpu.{module}", str(folder)]

        return self.run(command, env)

    def run(self, command: Callable[[Path], list[str]], env: dict[str, str]) -> Outcome:
        """Run a child until it ends or its time is up. `command` is given the folder for the child's events."""
        end = min(self._deadline, self._clock() + self._limit_s)
        if self._clock() >= end:
            return Outcome("not run", "No time was left.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            with (folder / "output").open("wb") as output:
                try:
                    process = subprocess.Popen(
                        command(folder),
                        cwd=ROOT,
                        env=os.environ | env | _NO_CONTACT | {"PYTHONFAULTHANDLER": "1"},
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                except OSError as error:
                    return Outcome("missing", str(error))
            try:
                while not (exited := _has_exited(process)) and self._clock() < min(end, self._deadline):
                    time.sleep(0.05)
            finally:
                _end(process)
            return _outcome(folder, process.returncode, exited)


def _has_exited(process: subprocess.Popen) -> bool:
    """Whether the child has ended. It is not reaped, so no other process can be given its id before `_end`."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _end(process: subprocess.Popen) -> None:
    """Kill the child's process group, and those of its descendants that have left the group."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in the GPU's driver cannot die.
        process.wait(timeout=5)


def _outcome(folder: Path, exit_code: int | None, exited: bool) -> Outcome:
    outcome = Outcome("done", events=Events(folder).read())
    if missing := outcome.last("missing"):
        outcome.status, outcome.error = "missing", missing["text"]
    elif error := outcome.last("error"):
        outcome.status, outcome.error = "failed", error["text"]
    elif not exited:
        outcome.status, outcome.error = "cut off", "Its time ran out."
    elif exit_code:
        lines = (folder / "output").read_text(encoding="utf-8", errors="replace").splitlines()
        # Python's fault handler prints the innermost frame first.
        crashes = [index for index, line in enumerate(lines) if line.startswith("Fatal Python error")]
        shown = lines[crashes[0] :][:_OUTPUT_LINES] if crashes else lines[-_OUTPUT_LINES:]
        outcome.status, outcome.error = "failed", "\n".join([*shown, f"Exit status {exit_code}."])
    return outcome
