"""Calls functions in processes, which are killed at a deadline."""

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
from typing import Any

from ding_llm._core.shipping import Parcel, pack
from ding_llm.errors import InputError

_LOADING_S = 600.0
# A worker ends itself at its deadline, and says where it was. This is how long it has for that.
_GRACE_S = 1.0
# Kills its process group once its input closes, which happens however this process ends.
_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")


class WorkerError(RuntimeError):
    """A call raised in a worker, or ended it. The traceback from there is in its notes."""


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self._dump = tempfile.TemporaryFile()  # noqa: SIM115
        shared = theirs.fileno(), self._dump.fileno()
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py")), *map(str, shared)]
        # In a group of their own, so that whatever a reward has started ends with it.
        guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=shared, process_group=guard.pid)
        theirs.close()
        self.kill = weakref.finalize(self, _kill, guard, self.process, guard.stdin, self.connection, self._dump)
        self._known: set[int] = set()
        self.places: list[int] = []
        """The calls that are under way."""
        self.deadline = self._seconds = 0.0
        self._send(sys.path)

    def begin(self, key: int, definition: Parcel, calls: dict[int, Any], seconds: float) -> None:
        self._send((key, None if key in self._known else definition, _packed(calls), seconds))
        self._known.add(key)
        self.places, self.deadline, self._seconds = list(calls), time.monotonic() + _LOADING_S, seconds

    def collect(self, outcomes: list[Any]) -> Exception | None:
        """Enter the calls that have finished. If the worker has ended before the rest did, returns why."""
        try:
            while self.places and self.connection.poll():
                kind, place, content = self.connection.recv()
                if kind == "unloadable":
                    raise InputError(f"A worker process cannot load the reward or its arguments:\n{content}")
                self.deadline = time.monotonic() + self._seconds + _GRACE_S  # Only now, so that loading does not count.
                if kind != "started":
                    outcomes[place] = content if kind == "done" else _noted(WorkerError(content[0]), content[1])
                    self.places.remove(place)
        except (EOFError, ConnectionError):
            return self._ended(late=False)
        return None if time.monotonic() < self.deadline else self._ended(late=True)

    def _send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `collect` reports a dead worker.
            self.connection.send(message)

    def _ended(self, late: bool) -> Exception:
        self._dump.seek(0)
        trace = self._dump.read().decode(errors="replace")
        self.kill()
        if late or trace.startswith("Timeout"):
            return _noted(TimeoutError(f"Killed after {self._seconds:g} s, the limit from reward_timeout_s."), trace)
        return _noted(WorkerError(f"The worker process died with exit status {self.process.returncode}."), trace)


def _kill(guard: subprocess.Popen[bytes], process: subprocess.Popen[bytes], *files: Any) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(guard.pid, signal.SIGKILL)
    process.kill()  # A reward may have left the group.
    guard.wait()
    process.wait()
    for each in files:
        each.close()


def _noted(error: Exception, trace: str) -> Exception:
    error.add_note(trace.rstrip())
    return error


def _packed(value: Any) -> Parcel:
    return pack(
        value, "The reward or its arguments", "Define it in a module or a file of its own, or set reward_workers=0."
    )


class Workers:
    """Up to `size` processes, started when they are first needed. A copy starts its own."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[_Worker] = []
        self._definitions: dict[int, tuple[Any, Parcel]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._size,)

    def run(
        self, fn: Any, prepare: Any, jobs: Sequence[tuple[Any, float]], overlap: bool = False, wary: bool = False
    ) -> list[Any]:
        """For each ((arguments, their log), seconds): (result, log), or an exception. `prepare` is not timed.

        With `overlap`, a worker takes its whole share at once, and has the seconds anew whenever a call finishes.
        With `wary`, a timeout before any result ends it, and leaves None for the other jobs.
        """
        if id(fn) not in self._definitions:
            self._definitions[id(fn)] = fn, _packed((fn, prepare))
        shares = min(self._size, len(jobs)) if overlap else len(jobs)
        todo = deque(range(first, len(jobs), shares) for first in range(shares))
        outcomes: list[Any] = [None] * len(jobs)
        busy: list[_Worker] = []
        try:
            while todo or busy:
                while todo and len(busy) < self._size:
                    calls = {place: jobs[place][0] for place in todo.popleft()}
                    busy.append(worker := self._take())
                    worker.begin(id(fn), self._definitions[id(fn)][1], calls, max(jobs[at][1] for at in calls))
                wait([each.connection for each in busy], min(each.deadline for each in busy) - time.monotonic())
                for worker in list(busy):
                    failure = worker.collect(outcomes)
                    if failure or not worker.places:
                        busy.remove(worker)
                        self._idle.append(worker)
                    if failure and len(worker.places) > 1:  # Any of them may have held up the others.
                        todo.extend(range(place, place + 1) for place in worker.places)
                    elif failure and worker.places:
                        outcomes[worker.places[0]] = failure
                        if wary and isinstance(failure, TimeoutError) and tuple not in map(type, outcomes):
                            return outcomes
        finally:
            for worker in busy:
                worker.kill()
        return outcomes

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    def _take(self) -> _Worker:
        self._idle = [each for each in self._idle if each.kill.alive and each.process.poll() is None]
        return self._idle.pop() if self._idle else _Worker()
