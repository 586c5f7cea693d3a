"""Runs users' async code on another thread's event loop, as a notebook already runs one on this thread."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def start(self, work: Awaitable[Any]) -> Future[Any]:
        """Begin the work on the loop. Cancelling the future cancels it."""

        async def wait() -> Any:
            return await work

        return asyncio.run_coroutine_threadsafe(wait(), self._loop)

    def _run(self) -> None:
        while True:
            # From a task, these end the loop as well. Whoever awaits the task gets them once it runs again.
            with suppress(SystemExit, KeyboardInterrupt):
                return self._loop.run_forever()


_running: LoopThread | None = None
_starting = threading.Lock()


def _loop() -> LoopThread:
    """The process's loop. It stays, as async clients bind their connections to the loop that first used them."""
    global _running
    with _starting:
        _running = _running or LoopThread("ding-async")
        return _running


def abandon_loop() -> str:
    """Leave a blocked loop behind, so that later work gets a new one. Returns where it is blocked."""
    global _running
    blocked, _running = _running, None
    return stack_of(blocked.thread) if blocked else ""


def stack_of(thread: threading.Thread) -> str:
    """The innermost frames of another thread, as text."""
    frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001
    return "".join(traceback.format_stack(frame, 4)).rstrip() if frame else ""


def start(work: Awaitable[Any]) -> Future[Any]:
    """Begin the work on the process's loop. Cancelling the future cancels it."""
    return _loop().start(work)


def finish(work: Awaitable[Any]) -> Any:
    """Do the work on the loop and return its result. An interrupt cancels it."""
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()
