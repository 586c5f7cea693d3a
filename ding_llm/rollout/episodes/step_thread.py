"""Threads for the blocking calls of one episode."""

import asyncio
import ctypes
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from ding_llm._core.background import stack_of


class _Abandoned(BaseException):
    pass


class StepThread:
    """A daemon, as an executor's thread would block exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.latest_s = 0.0
        """How long the latest call ran, without the hand-over between threads."""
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
        """A thread cannot be killed, but Python code in it can be made to raise. An endless loop would hog the GIL."""
        if self._thread.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Abandoned)
            )
        self.close()

    def _timed(self, call: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        try:
            return call()
        finally:
            self.latest_s = time.perf_counter() - began

    def _serve(self) -> None:
        try:
            while item := self._calls.get():
                call, future = item
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(self._timed(call))
                    except (StopIteration, SystemExit) as error:  # Neither can pass through an event loop.
                        future.set_exception(_as_failure(error))
                    except Exception as error:
                        future.set_exception(error)
        except _Abandoned:
            pass


class StepThreads:
    """Calls in a row share one thread, as an environment may be bound to it. A call beside another gets a new one."""

    def __init__(self) -> None:
        self._usual: StepThread | None = None
        self._busy = False

    def take(self) -> StepThread:
        if self._busy:
            return StepThread()
        self._usual, self._busy = self._usual or StepThread(), True
        return self._usual

    def give_back(self, thread: StepThread, hung: bool) -> None:
        if thread is self._usual:
            self._usual, self._busy = None if hung else thread, False
        if hung:
            thread.abandon()
        elif thread is not self._usual:
            thread.close()

    def close(self) -> None:
        if self._usual:
            self._usual.close()
        self._usual, self._busy = None, True  # A call that the workflow left running must keep no thread.


def _as_failure(error: BaseException) -> Exception:
    failure = RuntimeError(f"The call raised {error!r}.")
    failure.__cause__ = error
    return failure
