"""Runs users' async code on another thread's event loop, as a notebook already runs one on this thread."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple


class _Running(NamedTuple):
    loop: asyncio.AbstractEventLoop
    thread: threading.Thread


_running: _Running | None = None
_starting = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    """The process's one loop. It stays, as async clients bind their connections to the loop that first used them."""
    global _running
    with _starting:
        if _running is None:
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=_run, args=(loop,), name="ding-async", daemon=True)
            thread.start()
            _running = _Running(loop, thread)
        return _running.loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # From a task, these end the loop as well. Whoever awaits the task gets them once it runs again.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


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
    """Begin the work on the loop. Cancelling the future cancels it."""

    async def wait() -> Any:
        return await work

    return asyncio.run_coroutine_threadsafe(wait(), _loop())


def finish(work: Awaitable[Any]) -> Any:
    """Do the work on the loop and return its result. An interrupt cancels it."""
    future = start(work)
    try:
        return future.result()
    finally:
        future.cancel()
