"""A thread for the blocking calls of one episode."""

import asyncio
import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..background import stack_of


class _Abandoned(BaseException):
    pass


class StepThread:
    """Always the same thread, as an environment may be bound to it; and a daemon, as an executor's would block exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ding-episode", daemon=True)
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

    def _serve(self) -> None:
        try:
            while item := self._calls.get():
                call, future = item
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(call())
                    except (StopIteration, SystemExit) as error:  # Neither can pass through an event loop.
                        future.set_exception(_as_failure(error))
                    except Exception as error:
                        future.set_exception(error)
        except _Abandoned:
            pass


def _as_failure(error: BaseException) -> Exception:
    failure = RuntimeError(f"The call raised {error!r}.")
    failure.__cause__ = error
    return failure
