"""Calls reward functions in worker processes, which are killed at a deadline."""

import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ding_llm._core.child_process import ChildProcess
from ding_llm._core.rate_limits import NotCalledError
from ding_llm._core.shipping import Parcel, pack
from ding_llm.errors import InputError

_LOADING_TIMEOUT_S = 600.0
# A worker ends itself at its deadline, and says where it was. This is how long it has for that.
_GRACE_S = 1.0


class WorkerError(RuntimeError):
    """A call raised in a worker, or ended it. The traceback from there is in its notes."""


class WorkerBusyError(WorkerError):
    """A busy server refused a call in a worker. This has the form in which `retry_after` knows such an error."""

    status_code = 429

    def __init__(self, description: str, wait_s: float = 0.0) -> None:
        super().__init__(description)
        self.headers = {"Retry-After": wait_s}


class _Worker(ChildProcess):
    """One process of worker_main.py."""

    def __init__(self) -> None:
        self._dump = tempfile.TemporaryFile()  # noqa: SIM115  # Gets its stack if it hangs or crashes.
        dump_fd = self._dump.fileno()
        super().__init__(Path(__file__).with_name("worker_main.py"), dump_fd, pass_fds=[dump_fd])
        self.pending: list[int] = []
        """The indices of the calls that are under way."""
        self.deadline = 0.0
        self._timeout_s = 0.0
        self._loaded_keys: set[int] = set()
        self._send(sys.path)

    def begin(self, key: int, definition: Parcel, calls: dict[int, Any], timeout_s: float, slots: int) -> None:
        """Start calls, `slots` at once, of the function that `definition` holds. That is sent once for each `key`."""
        self._send((key, None if key in self._loaded_keys else definition, _packed(calls), timeout_s, slots))
        self._loaded_keys.add(key)
        self.pending = list(calls)
        self.deadline = time.monotonic() + _LOADING_TIMEOUT_S
        self._timeout_s = timeout_s

    def collect(self, outcomes: list[Any]) -> Exception | None:
        """Enter the outcomes of finished calls. If the worker has ended before the rest did, returns why."""
        try:
            while self.pending and self.connection.poll():
                kind, index, content = self.connection.recv()
                if kind == "refused":
                    raise InputError(content)
                # The first message is `started`, so loading does not count.
                self.deadline = time.monotonic() + self._timeout_s + _GRACE_S
                if kind == "done":
                    outcomes[index] = content
                    self.pending.remove(index)
                elif kind == "raised":
                    description, trace, wait_s = content
                    error = WorkerError(description) if wait_s is None else WorkerBusyError(description, wait_s)
                    outcomes[index] = _with_trace(error, trace)
                    self.pending.remove(index)
                elif kind == "held back":
                    outcomes[index] = NotCalledError()
                    self.pending.remove(index)
        except (EOFError, ConnectionError):
            return self._fail(overdue=False)
        return None if time.monotonic() < self.deadline else self._fail(overdue=True)

    def close(self) -> None:
        super().close()
        self._dump.close()

    def _send(self, message: Any) -> None:
        with suppress(ConnectionError):  # `collect` reports a dead worker.
            self.connection.send(message)

    def _fail(self, overdue: bool) -> Exception:
        """Close a worker that has died or is overdue, and return the error of its pending calls."""
        self._dump.seek(0)
        trace = self._dump.read().decode(errors="replace")
        self.close()
        if overdue or trace.startswith("Timeout"):
            error = TimeoutError(f"Killed after {self._timeout_s:g} s, the limit from reward_timeout_s.")
            return _with_trace(error, trace)
        return _with_trace(WorkerError(f"The worker process died with exit status {self.poll()}."), trace)


def _with_trace(error: Exception, trace: str) -> Exception:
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
        """By the function's id. The function is kept too, so that its id stays its own."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._size,)

    def run(
        self,
        fn: Any,
        prepare: Any,
        jobs: Sequence[tuple[Any, float]],
        overlap: int | None = None,
        stop_at_hang: bool = False,
    ) -> list[Any]:
        """Call `fn` for each ((arguments, their log), timeout), and return each one's (result, log) or exception.

        Once a busy server has refused a call, those that no worker has yet get a `NotCalledError`.

        Args:
            prepare: called once in each worker, without a deadline.
            overlap: how many async calls run at once, in all workers together. A worker then takes its whole share,
                and its timeout begins anew whenever a call finishes.
            stop_at_hang: a timeout before any result ends this, and leaves None for the other jobs.
        """
        key = id(fn)
        if key not in self._definitions:
            self._definitions[key] = fn, _packed((fn, prepare))
        _, definition = self._definitions[key]
        size = min(self._size, len(jobs), overlap or self._size)
        slots = overlap // size if overlap else 1
        share_count = size if overlap else len(jobs)
        shares: deque[Sequence[int]] = deque(range(first, len(jobs), share_count) for first in range(share_count))
        outcomes: list[Any] = [None] * len(jobs)
        busy: list[_Worker] = []
        try:
            while shares or busy:
                while shares and len(busy) < size:
                    calls = {index: jobs[index][0] for index in shares.popleft()}
                    worker = self._take()
                    busy.append(worker)
                    worker.begin(key, definition, calls, max(jobs[index][1] for index in calls), slots)
                first_deadline = min(worker.deadline for worker in busy)
                wait([worker.connection for worker in busy], first_deadline - time.monotonic())
                for worker in list(busy):
                    under_way = list(worker.pending)
                    failure = worker.collect(outcomes)
                    if any(isinstance(outcomes[index], WorkerBusyError) for index in under_way):
                        while shares:
                            for index in shares.pop():
                                outcomes[index] = NotCalledError()
                    if failure or not worker.pending:
                        busy.remove(worker)
                        self._idle.append(worker)
                    if failure and len(worker.pending) > 1:  # Any of them may have held up the others.
                        shares.extend([index] for index in worker.pending)
                    elif failure and worker.pending:
                        outcomes[worker.pending[0]] = failure
                        has_result = any(isinstance(outcome, tuple) for outcome in outcomes)
                        if stop_at_hang and isinstance(failure, TimeoutError) and not has_result:
                            return outcomes
        finally:
            for worker in busy:
                worker.close()
        return outcomes

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.poll() is None:
                return worker
            worker.close()
        return _Worker()
