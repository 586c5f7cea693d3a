"""Lets the parts of a run check their settings without effects: each stops before it would read, write or run code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_dry = ContextVar("is_dry", default=False)


class DryRunStop(BaseException):
    """A part has checked all that it can. It is no `Exception`, so that nothing reports it as that part's failure."""


@contextmanager
def dry_run() -> Iterator[None]:
    """Within this block, and on this thread only, `stop_if_dry_run` raises."""
    token = _is_dry.set(True)
    try:
        yield
    finally:
        _is_dry.reset(token)


def is_dry_run() -> bool:
    return _is_dry.get()


def stop_if_dry_run() -> None:
    """Call this before loading data or a model, running the user's code, connecting, or starting a process."""
    if is_dry_run():
        raise DryRunStop
