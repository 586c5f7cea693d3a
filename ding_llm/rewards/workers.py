"""Calls functions in processes, which are killed at a deadline."""

import io
import marshal
import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from ..errors import InputError, first_line
from ..plugins import imported_files

_LOADING_S = 600.0
# A worker ends itself at its deadline, and says where it was. This is how long it has for that.
_GRACE_S = 1.0


class WorkerError(RuntimeError):
    """A call raised in a worker, or ended it. The traceback from there is in its notes."""


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self._dump = tempfile.TemporaryFile()  # noqa: SIM115
        shared = theirs.fileno(), self._dump.fileno()
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py")), *map(str, shared)]
        # In a group of its own, so that whatever a reward has started ends with it.
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=shared, start_new_session=True)
        theirs.close()
        self.kill = weakref.finalize(self, _kill, self.process, self.connection, self._dump)
        self._known: set[int] = set()
        self.deadline = self._seconds = 0.0

    def begin(self, key: int, definition: bytes, payload: bytes, seconds: float) -> None:
        with suppress(ConnectionError):  # `outcome` reports a dead worker.
            new = None if key in self._known else definition
            self.connection.send((key, new, payload, seconds, sys.path, imported_files()))
        self._known.add(key)
        self.deadline, self._seconds = time.monotonic() + _LOADING_S, seconds

    def outcome(self) -> Any:
        """The result, or the failure; None while the call goes on."""
        try:
            if not self.connection.poll():
                return None if time.monotonic() < self.deadline else self._ended(late=True)
            kind, content = self.connection.recv()
        except (EOFError, ConnectionError):
            return self._ended(late=False)
        if kind == "unloadable":
            raise InputError(f"A worker process cannot load the reward or its arguments:\n{content}")
        if kind == "started":  # Only now, so that loading does not count.
            self.deadline = time.monotonic() + self._seconds + _GRACE_S
            return None
        return content if kind == "done" else _noted(WorkerError(content.strip().splitlines()[-1]), content)

    def _ended(self, late: bool) -> Exception:
        self._dump.seek(0)
        trace = self._dump.read().decode(errors="replace")
        self.kill()
        if late or trace.startswith("Timeout"):
            return _noted(TimeoutError(f"Killed after {self._seconds:g} s, the limit from reward_timeout_s."), trace)
        return _noted(WorkerError(f"The worker process died with exit status {self.process.returncode}."), trace)


def _kill(process: subprocess.Popen[bytes], *files: Any) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for each in files:
        each.close()


def _noted(error: Exception, trace: str) -> Exception:
    error.add_note(trace.rstrip())
    return error


class Workers:
    """Up to `size` processes, started when they are first needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[_Worker] = []
        self._definitions: dict[int, tuple[Any, bytes]] = {}

    def run(self, fn: Any, prepare: Any, jobs: Sequence[tuple[Any, float]]) -> list[Any]:
        """For each ((arguments, their log), seconds): (result, log), or an exception. `prepare` is not timed."""
        if id(fn) not in self._definitions:
            self._definitions[id(fn)] = fn, _pickled((fn, prepare))
        todo, outcomes = deque(enumerate(jobs)), [None] * len(jobs)
        busy: dict[_Worker, int] = {}
        try:
            while todo or busy:
                while todo and len(busy) < self._size:
                    place, (payload, seconds) = todo.popleft()
                    self._idle = [each for each in self._idle if each.kill.alive and each.process.poll() is None]
                    busy[worker := self._idle.pop() if self._idle else _Worker()] = place
                    worker.begin(id(fn), self._definitions[id(fn)][1], _pickled(payload), seconds)
                wait([each.connection for each in busy], min(each.deadline for each in busy) - time.monotonic())
                for worker in list(busy):
                    if (outcome := worker.outcome()) is not None:
                        outcomes[busy.pop(worker)] = outcome
                        self._idle.append(worker)
        finally:
            for worker in busy:
                worker.kill()
        return outcomes

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle's own way blanks the file name, which a traceback needs.
        return (
            (marshal.loads, (marshal.dumps(value),)) if isinstance(value, CodeType) else super().reducer_override(value)
        )


def _pickled(value: Any) -> bytes:
    try:
        _Pickler(data := io.BytesIO()).dump(value)
    except Exception as error:  # Each object refuses in its own way.
        raise InputError(
            f"The reward or its arguments cannot be sent to a worker process: {first_line(error)}. "
            "Define it in a module or a file of its own, or set reward_workers=0."
        ) from error
    return data.getvalue()
