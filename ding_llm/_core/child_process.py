"""Runs one of our programs in a child process, which ends with its parent and takes along all that it has started."""

import os
import shutil
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

# Leads the child's process group. Its input closes however the parent ends, even by SIGKILL. It then waits $1 seconds,
# removes the folder $2, and kills the group. A thread in the child could not do that while a call holds the GIL.
_GUARD = """trap '' HUP INT TERM; read _; sleep "$1"; rm -rf "$2"; kill -s KILL 0"""
_POLL_S = 1.0
_EXIT_S = 10.0


class ChildDiedError(RuntimeError):
    """The child ended before it answered."""


class ChildProcess:
    """Runs the file `program`, which reaches its parent through `Connection(int(sys.argv[1]))`.

    Unlike multiprocessing, this does not run the user's script again. The child has a process group of its own, so a
    Ctrl-C in the terminal reaches only the parent.

    Args:
        args: further arguments of the program.
        output: where its stdout and stderr go; by default, to ours.
        pass_fds: open files that it inherits.
        folder: a temporary folder that is removed when it ends.
        grace_s: how long it has to end by itself once its connection has closed.
    """

    def __init__(
        self,
        program: Path,
        *args: object,
        environment: Mapping[str, str] | None = None,
        output: IO[Any] | None = None,
        pass_fds: Sequence[int] = (),
        folder: Path | None = None,
        grace_s: int = 0,
    ) -> None:
        guard_command = ["/bin/sh", "-c", _GUARD, "guard", str(grace_s), str(folder or "")]
        guard = subprocess.Popen(guard_command, stdin=subprocess.PIPE, process_group=0)
        self.connection, child_end = Pipe()
        with child_end:
            # -P keeps the program's folder off the path, as our modules there may be named like Python's.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", program, str(child_end.fileno()), *map(str, args)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[child_end.fileno(), *pass_fds],
                process_group=guard.pid,
            )
        self.pid = self._process.pid
        self._end = weakref.finalize(self, _end, os.getpid(), guard, self._process, self.connection, folder, grace_s)

    @property
    def closed(self) -> bool:
        return not self._end.alive

    def poll(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    def request(self, message: Any, timeout_s: float) -> Any:
        """Send a message and return the answer.

        Whatever keeps the answer from coming closes the child, or a late one would pass for that of the next request.
        """
        try:
            return self._exchange(message, timeout_s)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the child and its process group. Garbage collection and Python's exit do so too."""
        self._end()

    def _exchange(self, message: Any, timeout_s: float) -> Any:
        deadline = time.monotonic() + timeout_s
        with suppress(EOFError, ConnectionError):
            self.connection.send(message)
            while self.poll() is None:  # A fork of the child may keep the connection open after the child has died.
                if self.connection.poll(min(_POLL_S, timeout_s)):
                    return self.connection.recv()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The child process gave no answer within {timeout_s:g} s.")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        raise ChildDiedError(f"The child process died with exit status {self.poll()}.")


def _end(
    parent_pid: int,
    guard: subprocess.Popen[bytes],
    child: subprocess.Popen[bytes],
    connection: Connection,
    folder: Path | None,
    grace_s: int,
) -> None:
    if os.getpid() != parent_pid:  # A fork of the parent is exiting.
        return
    try:
        if grace_s:
            connection.close()
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace_s)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(guard.pid, signal.SIGKILL)
        child.kill()  # It may have left the group.
        guard.communicate()
        child.wait()
        connection.close()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
