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
_step: ContextVar[dict["FailureWatch", _Record] | None] = ContextVar("step", default=None)


class NoScoreError(InputError):
    """A reward ran, but gave no reply a number."""


def describe(error: BaseException) -> str:
    return scrub(f"{type(error).__name__}: {first_line(error)}")


@contextmanager
def withheld() -> Iterator[dict["FailureWatch", _Record]]:
    """Gathers what the watches are told in here, and judges none of it."""
    token = _step.set(records := dict[FailureWatch, _Record]())
    try:
        yield records
    finally:
        _step.reset(token)


@contextmanager
def one_step() -> Iterator[None]:
    """All that a watch is told in here counts as one step, which is judged at the end."""
    with withheld() as records:
        yield
    for watch, record in records.items():
        watch.record(*record)


class FailureWatch:
    """Reports the failures of one reward or workflow, step by step, and raises the last of them when they persist."""

    def __init__(self, who: str, what: str, max_failed_steps: int, key: str = "") -> None:
        """`key` tells it from others of its name, in the same way in every process."""
        self._who, self._what, self._limit = who, what, max_failed_steps
        self.arguments = who, what, max_failed_steps, key
        self._streak, self._has_worked = 0, False
        self._reminder = Reminder()

    def record(self, errors: Sequence[BaseException], attempts: int, whole_step: bool) -> None:
        """`whole_step`: nothing else was attempted in this step."""
        if (records := _step.get()) is not None:
            earlier, count, whole = records.get(self, ([], 0, False))
            records[self] = [*earlier, *errors], count + attempts, whole or whole_step
            return
        self._has_worked |= len(errors) < attempts or current_run.resumed
        self._streak = self._streak + 1 if 10 * len(errors) >= 9 * attempts else 0
        if not errors:
            return
        summary = f"{self._who} failed on {len(errors)} of {attempts} {self._what}"
        if self._streak >= self._limit or (whole_step and not self._has_worked):
            since = f"has kept failing for {self._streak} steps" if self._has_worked else "has never worked"
            error = errors[-1]
            if not isinstance(error, Exception | KeyboardInterrupt):  # A SystemExit could pass for a finished run.
                error = RuntimeError(f"{self._who} raised {error!r}.")
                error.__cause__ = errors[-1]
            error.add_note(f"{summary}, and {since}. Correct the cause above.")
            raise error
        trace = "".join(traceback.format_exception(errors[-1]))
        self._reminder.warn("%s, which stay unscored. The last failure:\n%s", summary, trace)
