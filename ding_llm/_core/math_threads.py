"""Notices math-verify off the main thread. There its time limits raise, which a reward's handler makes a quiet 0."""

import sys
import threading
from collections.abc import Callable
from typing import Any

_strays = 0


class _Timeout:
    """Stands in for the library's `timeout`, which each `parse` and `verify` calls, however it was reached."""

    def __init__(self, original: Callable[..., Any], lift_limits: bool) -> None:
        self._original, self._lifts = original, lift_limits

    def __call__(self, timeout_seconds: int | None = 10) -> Any:
        global _strays
        if timeout_seconds and threading.current_thread() is not threading.main_thread():
            _strays += 1
            timeout_seconds = None if self._lifts else timeout_seconds
        return self._original(timeout_seconds)


def watch(lift_limits: bool = False) -> int | None:
    """How many such calls there have been since the first look; None while the library is not imported.

    `lift_limits` makes them work, with no limit. That is for a process which is killed at a deadline.
    """
    for name in ("math_verify.parser", "math_verify.grader"):
        names = getattr(sys.modules.get(name), "__dict__", {})
        if "timeout" in names and not isinstance(names["timeout"], _Timeout):
            names["timeout"] = _Timeout(names["timeout"], lift_limits)
    return _strays if "math_verify" in sys.modules else None
