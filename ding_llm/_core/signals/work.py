"""The work under way, such as a step. It can be aborted until it commits, which it does before it changes weights."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Work:
    rescue: Callable[[], None] | None = None
    """Saves the last finished step while this work's thread is stuck."""
    committed: bool = False
    aborted: bool = False
    shields: int = 0
    """How many `unabortable` blocks it is in."""


_work: Work | None = None
_lock = threading.RLock()


@contextmanager
def abortable(rescue: Callable[[], None] | None = None) -> Iterator[Work]:
    """Mark a block as work that SIGTERM need not wait for."""
    global _work
    with _lock:
        outer = _work
        _work = Work(rescue)
    try:
        yield _work
    finally:
        with _lock:
            _work = outer


@contextmanager
def unabortable() -> Iterator[None]:
    """Mark a part of such work that SIGTERM must wait for."""
    with _lock:
        work = _work or Work()
        work.shields += 1
    try:
        yield
    finally:
        with _lock:
            work.shields -= 1


def commit(*_: Any) -> None:
    """Say that the step can no longer be undone. It takes any arguments, to serve as an optimizer's hook."""
    with _lock:
        if _work and _work.aborted:  # A user's code has swallowed the interrupt, so its result cannot be trusted.
            raise KeyboardInterrupt
        if _work:
            _work.committed = True


def is_committed() -> bool:
    return _work is not None and _work.committed


def abort() -> bool:
    """Keep the work under way from ever committing. Returns False if there is none that can be given up now."""
    with _lock:
        if _work is None or _work.committed or _work.shields:
            return False
        _work.aborted = True
        return True


def is_aborted() -> bool:
    with _lock:
        return _work is not None and _work.aborted and not _work.shields


@contextmanager
def rescuing() -> Iterator[Callable[[], None] | None]:
    """Yield the rescue of the aborted work, if there is one. Meanwhile, no other thread can commit or leave it."""
    with _lock:
        yield _work.rescue if _work and is_aborted() else None


def wait_if_rescued() -> None:
    """Hold this thread while another saves the run, so that it changes no state."""
    with _lock:
        pass
