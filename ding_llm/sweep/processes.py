"""Runs a sweep's jobs in child processes: in turn, or side by side on GPUs of their own."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import IO, Any, TypeVar

from ding_llm._core import signals
from ding_llm._core.child_process import ChildDiedError, ChildProcess
from ding_llm._core.log import logger, printable
from ding_llm.errors import RunError, Terminated

_T = TypeVar("_T")
_PROGRAM = Path(__file__).with_name("worker.py")
_POLL_S = 0.05
_OUTPUT_WAIT_S = 5.0


@dataclass
class Job:
    name: str
    call: Callable[[], object]
    """It reaches the child through a socket, so no secret of it is on a command line or in a file."""
    log: Path
    gpus: int = 0
    """How many GPUs it gets to itself. At 0 it runs alone, and sees all that the sweep sees."""


def call_in_child(call: Callable[[], _T]) -> _T:
    """The result of a call in a new process, whose output goes to ours."""
    child = ChildProcess(_PROGRAM)
    try:
        child.connection.send(sys.path)
        result, error = child.request(call, inf)
    except ChildDiedError:
        raise RunError(f"The check of the runs failed, as {_cause_of_death(child.poll())}.") from None
    finally:
        child.close()
    if error:
        raise error
    return result


def run_jobs(jobs: Sequence[Job], gpus: Sequence[str]) -> dict[str, str]:
    """Run all jobs, each as soon as its GPUs are free. Returns why each one failed that did, by its name.

    `gpus` are named as CUDA_VISIBLE_DEVICES names them. After Ctrl-C or SIGTERM, this waits for the jobs under way to
    save, and raises.
    """
    waiting = list(jobs)
    running: list[_Process] = []
    failures = {}
    with signals.deferred(saves=True):
        try:
            while (waiting or running) and not signals.pending():
                for job in list(waiting):
                    if (given := _free_gpus(job, running, gpus)) is not None:
                        running.append(_Process(job, given))
                        waiting.remove(job)
                        place = f" on GPU {','.join(given)}" if given else ""
                        count = f"{len(jobs) - len(waiting)} of {len(jobs)}"
                        logger.info("Started %s (%s)%s. Its log is %s.", job.name, count, place, job.log)
                time.sleep(_POLL_S)
                for process in [process for process in running if process.has_ended]:
                    running.remove(process)
                    if failure := process.finish():
                        failures[process.job.name] = failure
                        logger.error("%s failed: %s", process.job.name, failure)
                    else:
                        logger.info("Finished %s.", process.job.name)
            if not isinstance(signals.pending(), Terminated):
                _stop(running, signal.SIGINT)  # Each ends its step. Another Ctrl-C raises here.
        finally:
            try:
                _stop(running, signal.SIGTERM)  # Each gives its step up. Yet another Ctrl-C raises here.
            finally:
                for process in running:
                    process.finish()
    return failures


def _free_gpus(job: Job, running: Sequence["_Process"], gpus: Sequence[str]) -> list[str] | None:
    """The GPUs on which a job can start now, or None if it has to wait."""
    if job.gpus > len(gpus):
        raise ValueError(f"{job.name} needs {job.gpus} GPUs of {len(gpus)}, and could never start.")
    if running and not (job.gpus and all(process.gpus for process in running)):
        return None
    free = [gpu for gpu in gpus if not any(gpu in process.gpus for process in running)]
    return free[: job.gpus] if len(free) >= job.gpus else None


def _stop(running: Sequence["_Process"], number: signal.Signals) -> None:
    """Send a signal, and wait for all to end. After Ctrl-C, a SIGTERM ends the wait."""
    for process in running:
        process.send_signal(number)
    while not all(process.has_ended for process in running):
        if number == signal.SIGINT and isinstance(signals.pending(), Terminated):
            return
        time.sleep(_POLL_S)


class _Process:
    """A job under way. Its output goes through this process, which keeps secrets out of the log."""

    def __init__(self, job: Job, gpus: list[str]) -> None:
        self.job = job
        self.gpus = gpus
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
        job.log.parent.mkdir(parents=True, exist_ok=True)
        read_end, write_end = os.pipe()
        output = open(read_end, errors="backslashreplace")  # noqa: SIM115  # The thread closes it.
        self._copier = threading.Thread(target=self._copy_to_log, args=[output], name="sweep-log", daemon=True)
        self._copier.start()
        with open(write_end, "wb") as pipe:
            self._child = ChildProcess(_PROGRAM, environment=environment, output=pipe)
        with suppress(ConnectionError):  # It has died already, which `finish` reports.
            self._child.connection.send(sys.path)
            self._child.connection.send(job.call)

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def send_signal(self, number: signal.Signals) -> None:
        if not self.has_ended:
            os.kill(self._child.pid, number)

    def finish(self) -> str | None:
        """End the child with all that it has started. Returns why it failed, if it did."""
        answer: Any = None
        with suppress(EOFError, ConnectionError):
            if self._child.connection.poll():
                answer = self._child.connection.recv()
        self._child.close()
        self._copier.join(_OUTPUT_WAIT_S)  # A program that has left the child's group may still hold the pipe.
        error = answer[1] if answer else _cause_of_death(self._child.poll())
        if error is None:
            return None
        self._append_to_log(f"The run ended early: {error}\n")
        return printable(str(error))

    def _copy_to_log(self, output: IO[str]) -> None:
        with output:
            for line in output:
                self._append_to_log(line)

    def _append_to_log(self, text: str) -> None:
        # On a full disk the output must still be read, or the child would block.
        with suppress(OSError), self.job.log.open("a", encoding="utf-8") as log:
            log.write(printable(text))


def _cause_of_death(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "its process was killed, perhaps for lack of memory"
    if status is not None and status < 0:
        return f"its process ended by signal {-status} ({signal.strsignal(-status)})"
    return f"its process exited with status {status} before it had finished"
