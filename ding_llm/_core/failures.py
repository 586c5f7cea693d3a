"""Failures of users' code, which cost a sample until they show that the code is broken."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ding_llm.errors import InputError, first_line
from ding_llm.scrub import scrub

from .current_run import current_run
from .log import Reminder

_Record = tuple[list[BaseException], int, bool]
"""The arguments of `FailureWatch.record`."""
_step: ContextVar[dict["FailureWatch", _Record] | None] = ContextVar("step", default=None)


class NoScoreError(InputError):
    """A reward ran, but gave no reply a number."""


def describe(error: BaseException) -> str:
    """An error in one line, without secrets."""
    return scrub(f"{type(error).__name__}: {first_line(error)}")


@contextmanager
def withheld() -> Iterator[dict["FailureWatch", _Record]]:
    """Gather what the watches are told in this block, and judge none of it."""
    records: dict[FailureWatch, _Record] = {}
    token = _step.set(records)
    try:
        yield records
    finally:
        _step.reset(token)


@contextmanager
def one_step() -> Iterator[None]:
    """Count all that a watch is told in this block as one step, which is judged at the end."""
    with withheld() as records:
        yield
    for watch, record in records.items():
        watch.record(*record)


class FailureWatch:
    """Reports the failures of one reward or workflow, step by step, and raises the last of them when they persist."""

    def __init__(self, who: str, what: str, max_failed_steps: int, key: str = "") -> None:
        """`key` tells it from others of its name, in the same way in every process."""
        self._who = who
        self._what = what
        self._max_failed_steps = max_failed_steps
        self.arguments = who, what, max_failed_steps, key
        """From which another process builds the same watch."""
        self._failed_steps = 0
        self._has_worked = False
        self._reminder = Reminder()

    def record(self, errors: Sequence[BaseException], attempts: int, whole_step: bool) -> None:
        """Judge one step's errors. `whole_step`: nothing else was attempted in that step."""
        if (records := _step.get()) is not None:
            earlier, count, whole = records.get(self, ([], 0, False))
            records[self] = [*earlier, *errors], count + attempts, whole or whole_step
            return
        if len(errors) < attempts or current_run.resumed:
            self._has_worked = True
        mostly_failed = 10 * len(errors) >= 9 * attempts
        self._failed_steps = self._failed_steps + 1 if mostly_failed else 0
        if not errors:
            return
        summary = f"{self._who} failed on {len(errors)} of {attempts} {self._what}"
        if self._failed_steps >= self._max_failed_steps or (whole_step and not self._has_worked):
            since = f"has kept failing for {self._failed_steps} steps" if self._has_worked else "has never worked"
            error = errors[-1]
            if not isinstance(error, Exception | KeyboardInterrupt):  # A SystemExit could pass for a finished run.
                error = RuntimeError(f"{self._who} raised {error!r}.")
                error.__cause__ = errors[-1]
            error.add_note(f"{summary}, and {since}. Correct the cause above.")
            raise error
        trace = "".join(traceback.format_exception(errors[-1]))
        self._reminder.warn("%s, which stay unscored. The last failure:\n%s", summary, trace)
