"""Reports the calls of some Python functions through Python's public hooks, without replacing them.

From Python 3.12, `sys.monitoring` does so on every thread, at no cost to other code. Python 3.11 has only
`sys.setprofile`, which slows Python code down, so there it is on only where users' code runs off the main thread.
"""

import ctypes
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import CodeType, FrameType
from typing import Any

_UNSTICK_EVERY_S = 0.1
_THREAD_START_S = 0.25
# Both by the id of a function's code, whose hash is slow.
_codes: dict[int, CodeType] = {}
_listeners: dict[int, Callable[[FrameType], None]] = {}


def report_calls(function: Callable[..., Any], on_call: Callable[[FrameType], None]) -> None:
    """While a `CallHook` is installed, give `on_call` the frame of each call of the function. Call this on import."""
    code = function.__code__
    _codes[id(code)] = code
    _listeners[id(code)] = on_call


if sys.version_info >= (3, 12):

    class CallHook:
        """Reports the calls between `install` and `uninstall`."""

        def install(self) -> None:
            self._tool = next(tool for tool in (4, 3, 5, 2) if sys.monitoring.get_tool(tool) is None)
            sys.monitoring.use_tool_id(self._tool, "ding_llm")
            sys.monitoring.register_callback(self._tool, sys.monitoring.events.PY_START, self._on_start)
            for code in _codes.values():
                sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.PY_START)

        def uninstall(self) -> None:
            for code in _codes.values():
                sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.NO_EVENTS)
            sys.monitoring.free_tool_id(self._tool)

        def on_this_thread(self) -> nullcontext[None]:
            return nullcontext()

        def _on_start(self, code: CodeType, _: int) -> None:
            _listeners[id(code)](inspect.currentframe().f_back)

else:

    class CallHook:
        """The same for threads that are started meanwhile, and for ours within `on_this_thread`."""

        def __init__(self) -> None:
            def profile(frame: FrameType, event: str, _: Any) -> None:
                if event == "call" and id(frame.f_code) in _listeners:
                    _listeners[id(frame.f_code)](frame)

            self._profile = profile
            self._local = threading.local()
            self._unsticker: threading.Thread | None = None

        def install(self) -> None:
            if self._unsticker is None or not self._unsticker.is_alive():  # A fork has no threads.
                self._unsticker = _start_unsticker()
            self._previous = threading.getprofile()
            threading.setprofile(self._previous or self._on_new_thread)  # A user's profiler is left alone.

        def uninstall(self) -> None:
            threading.setprofile(self._previous)

        @contextmanager
        def on_this_thread(self) -> Iterator[None]:
            """Profile this thread, unless it is the main one. Coroutines may enter and leave in any order."""
            self._local.blocks = getattr(self._local, "blocks", 0) + 1
            if sys.getprofile() is None and threading.current_thread() is not threading.main_thread():
                sys.setprofile(self._profile)
            try:
                yield
            finally:
                self._local.blocks -= 1
                if not self._local.blocks and sys.getprofile() is self._profile:
                    sys.setprofile(None)

        def _on_new_thread(self, *_: Any) -> None:
            """Profile a thread of the user's for its whole life, as it may be a pool's and get such work again."""
            is_ours = threading.current_thread().name.startswith("ding-")
            sys.setprofile(None if is_ours else self._profile)


def raise_in_thread(thread: threading.Thread, error: type[BaseException]) -> None:
    """Make a thread raise as soon as it runs Python code.

    In Python 3.11, a new thread has its parent's id until it runs. It would get the exception and die, and the parent
    would wait for it for ever, in a pool with a lock that all pools share. So this lets new threads begin first.
    """
    deadline = time.monotonic() + _THREAD_START_S
    while time.monotonic() < deadline and any(other.ident is None for other in threading.enumerate()):
        time.sleep(0.001)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))


def _start_unsticker() -> threading.Thread:
    """Start a thread that works around a fault of Python 3.11.

    While an exception as from `raise_in_thread` waits for a thread that is blocked, every profiled thread spins at
    its next call. That ends once any thread takes such an exception, and the waiting one is still delivered.
    """
    running = threading.Event()

    def unstick_forever() -> None:
        running.set()
        while True:
            time.sleep(_UNSTICK_EVERY_S)
            with suppress(InterruptedError):
                raise_in_thread(thread, InterruptedError)

    thread = threading.Thread(target=unstick_forever, name="ding-unsticker", daemon=True)
    thread.start()
    running.wait()
    return thread
