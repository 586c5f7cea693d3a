"""Failures of users' code, which cost a sample until they show that the code is broken."""

import traceback
from collections.abc import Sequence

from .errors import first_line
from .log import Reminder


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


class FailureWatch:
    """Reports the failures of one reward or workflow, step by step, and raises the last of them when they persist."""

    def __init__(self, who: str, what: str, max_failed_steps: int) -> None:
        self._who, self._what, self._limit = who, what, max_failed_steps
        self._streak, self._has_worked = 0, False
        self._reminder = Reminder()

    def record(self, errors: Sequence[BaseException], attempts: int, whole_step: bool) -> None:
        """`whole_step`: nothing else was attempted in this step."""
        self._has_worked |= len(errors) < attempts
        self._streak = self._streak + 1 if 10 * len(errors) >= 9 * attempts else 0
        if not errors:
            return
        summary = f"{self._who} failed on {len(errors)} of {attempts} {self._what}"
        if self._streak >= self._limit or (whole_step and not self._has_worked):
            since = f"has kept failing for {self._streak} steps" if self._has_worked else "has never worked"
            errors[-1].add_note(f"{summary}, and {since}. Correct the cause above.")
            raise errors[-1]
        trace = "".join(traceback.format_exception(errors[-1]))
        self._reminder.warn("%s, which stay unscored. The last failure:\n%s", summary, trace)
