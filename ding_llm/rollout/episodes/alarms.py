"""Notices an episode's attempts to use `signal.alarm`, which works only on the main thread.

Code such as `try: verify(...) except Exception: return 0` would turn Python's refusal into a reward.
"""

import functools
import importlib
import signal
from contextvars import ContextVar
from typing import Any

from ding_llm.errors import InputError

_refusals: ContextVar[list[InputError]] = ContextVar("refusals")


def watch_alarms() -> list[InputError]:
    """A list that gets the first refusal in this task, or in the tasks and step threads that it starts."""
    _listen()
    _refusals.set(refusals := list[InputError]())
    return refusals


@functools.cache
def _listen() -> None:
    # Beneath `signal.signal`, which may already have been imported by name. What it does stays the same.
    module: Any = importlib.import_module("_signal")
    original = module.signal

    @functools.wraps(original)
    def set_handler(number: int, handler: Any, /) -> Any:
        try:
            return original(number, handler)
        except ValueError as cause:
            if number == getattr(signal, "SIGALRM", None) and (refusals := _refusals.get(None)) == []:
                error = InputError(
                    "An environment, tool or workflow tried to set a time limit by signal.alarm, which cannot work on "
                    "an episode's thread. Turn that limit off, as rollout.step_timeout_s takes its place. For "
                    "math-verify, call parse(..., parsing_timeout=None) and verify(..., timeout_seconds=None)."
                )
                error.__cause__ = cause
                refusals.append(error)
            raise

    module.signal = set_handler
