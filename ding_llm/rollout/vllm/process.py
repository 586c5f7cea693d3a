"""vLLM in a process of its own. In ours it would patch torch, reseed it, and take the default process group."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

_CLOSING_S = 10.0
_LOG_LINES = 40


class VllmError(RuntimeError):
    """A call raised in vLLM's process, or ended it. The end of its log is in the notes."""


class VllmProcess:
    """Runs the calls of main.py. One that fails or is interrupted closes it, as its state is then unknown."""

    def __init__(self, environment: Mapping[str, str], timeout_s: float) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ding-llm-vllm-"))
        self._timeout_s = timeout_s
        self._log = self.folder / "vllm.log"
        self._connection, theirs = Pipe()
        program = Path(__file__).with_name("main.py")
        with theirs, self._log.open("w") as log:
            output = None if "VLLM_LOGGING_LEVEL" in environment else log
            # Not through multiprocessing, which would run the user's script again. In a group of its own, so that
            # its workers end with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", program, str(theirs.fileno()), self.folder],
                env={**environment, "TMPDIR": str(self.folder)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _close, self._process, self._connection, self.folder, os.getpid())

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def call(self, method: str, *args: Any) -> Any:
        try:
            failure, result = self._exchange(method, args)
            if failure:
                raise VllmError(failure)
        except BaseException as error:
            if isinstance(error, VllmError | TimeoutError) and self._log.exists():
                lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                error.add_note("\n".join(["The end of vLLM's log:", *lines]))
            self.close()
            raise
        return result

    def _exchange(self, method: str, args: tuple[Any, ...]) -> Any:
        deadline = time.monotonic() + self._timeout_s
        with suppress(EOFError, ConnectionError):
            self._connection.send((method, args))
            # A forked worker may keep the connection open after the process has died.
            while self._process.poll() is None:
                if self._connection.poll(min(1, self._timeout_s)):
                    return self._connection.recv()
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"vLLM's `{method}` took over vllm.timeout_s={self._timeout_s:g}. If it is slow, raise that."
                    )
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_S)
        raise VllmError(
            f"vLLM's process died in `{method}` with exit status {self._process.returncode}. "
            "Status -9 often means that the machine ran out of memory."
        )


def _close(process: subprocess.Popen[bytes], connection: Connection, folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked copy of the owner is exiting.
        return
    connection.close()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_CLOSING_S)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)
