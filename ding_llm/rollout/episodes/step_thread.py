"""Threads for the blocking calls of one episode."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from ding_llm._core.alarm_watch import running_user_code
from ding_llm._core.background import stack_of
from ding_llm._core.call_hook import raise_in_thread


class _Abandoned(BaseException):
    """Is raised in a thread whose call has hung."""


class StepThread:
    """Makes calls one after another. It is a daemon, as an executor's thread that hangs would block Python's exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=copy_context().run, args=[self._serve], name="ding-episode", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((call, future))
        return asyncio.wrap_future(future)

    def stack(self) -> str:
        return stack_of(self._thread)

    def close(self) -> None:
        self._calls.put(None)

    def abandon(self) -> None:
        """Make the thread's Python code raise. A thread cannot be killed, and an endless loop would hog the GIL."""
        if self._thread.is_alive():
            raise_in_thread(self._thread, _Abandoned)
        self.close()

    def _serve(self) -> None:
        with suppress(_Abandoned):
            while item := self._calls.get():
                call, future = item
                if future.set_running_or_notify_cancel():
                    _run(call, future)


def _run(call: Callable[[], Any], future: Future[Any]) -> None:
    try:
        with running_user_code():
            result = call()
    except (StopIteration, SystemExit) as error:  # Neither can pass through an event loop.
        failure = RuntimeError(f"The call raised {error!r}.")
        failure.__cause__ = error
        future.set_exception(failure)
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class StepThreads:
    """Calls in a row share one thread, as an environment may be bound to it. A call beside another gets a new one."""

    def __init__(self) -> None:
        self._shared: StepThread | None = None
        self._is_available = True

    def take(self) -> StepThread:
        if not self._is_available:
            return StepThread()
        self._is_available = False
        self._shared = self._shared or StepThread()
        return self._shared

    def give_back(self, thread: StepThread, hung: bool) -> None:
        is_shared = thread is self._shared
        if is_shared:
            self._is_available = True
        if hung:
            thread.abandon()
            if is_shared:
                self._shared = None
        elif not is_shared:
            thread.close()

    def close(self) -> None:
        if self._shared:
            self._shared.close()
        self._shared = None
        self._is_available = False  # A call that the workflow left running must keep no thread.
