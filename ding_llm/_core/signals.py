"""Says when work may be interrupted or given up, and puts an interrupt off until then.

In a notebook, an interrupt waits for a place where stopping is known to be safe, or else for the step's end, unless it
is repeated. Work can be given up until it commits, which it does before it changes any weights.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from .kernel import in_kernel


@dataclass
class _Work:
    """A step, or other work under way that a signal may abort."""

    rescue: Callable[[], None] | None = None
    """Saves the last finished step while this work's thread is stuck."""
    committed: bool = False
    aborted: bool = False
    shields: int = 0


@dataclass
class _Interrupts:
    caught: bool = False
    pending: bool = False
    safe: bool = False
    shielded: bool = False
    saves: bool = False
    """The first interrupt waits for the step's end, where a checkpoint is taken."""

    @property
    def stops_at_once(self) -> bool:
        return self.safe and not (self.saves or (_work and _work.committed))

    def receive(self, number: int, frame: Any) -> None:
        if not self.shielded and (self.pending or self.stops_at_once):
            self.stop()
        if not self.pending:  # Not through logging, which the signal may have interrupted.
            when = b"after this step, with a checkpoint" if self.saves else b"as soon as that is safe"
            os.write(2, b"Stopping %b. Interrupt again to stop at once.\n" % when)
        self.pending = True

    def stop(self) -> None:
        self.pending = self.safe = False
        abort()
        raise KeyboardInterrupt


_now = _Interrupts()
_work: _Work | None = None
_work_lock = threading.RLock()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _setting(name: str) -> Iterator[None]:
    before = getattr(_now, name)
    try:
        setattr(_now, name, before or _on_main_thread())
        yield
    finally:
        if _on_main_thread():
            setattr(_now, name, before)


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """A handler of the user's own is left alone."""
    if not (in_kernel() and _on_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    vars(_now).update(vars(_Interrupts(caught=True)))
    signal.signal(signal.SIGINT, _now.receive)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _now.caught = False
    if _now.pending:
        _now.stop()


@contextmanager
def interruptible() -> Iterator[None]:
    """Around long work that can simply be done again."""
    if not _now.caught or not _on_main_thread():
        yield
        return
    with _setting("safe"):
        if _now.stops_at_once:
            stop_if_interrupted()
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Around short work that must not be left half done, however often the user interrupts."""
    with holding_interrupts(), _setting("shielded") if _now.caught else ExitStack(), unabortable():
        yield


def saving_on_interrupt() -> AbstractContextManager[None]:
    return _setting("saves")


def pending() -> KeyboardInterrupt | None:
    return KeyboardInterrupt() if _now.caught and _now.pending else None


def stop_if_interrupted() -> None:
    if _now.caught and _now.pending and not _now.shielded and _on_main_thread():
        _now.stop()


def commit(*_: Any) -> None:
    """From here on the step cannot be undone."""
    with _work_lock:
        if _work and _work.aborted:  # A user's code has swallowed the interrupt, so its result cannot be trusted.
            raise KeyboardInterrupt
        if _work:
            _work.committed = True


@contextmanager
def abortable(rescue: Callable[[], None] | None = None) -> Iterator[_Work]:
    """Around work that SIGTERM need not wait for."""
    global _work
    with _work_lock:
        outer, _work = _work, _Work(rescue)
    try:
        yield _work
    finally:
        with _work_lock:
            _work = outer


@contextmanager
def unabortable() -> Iterator[None]:
    """Around a part of such work that SIGTERM must wait for."""
    with _work_lock:
        work = _work or _Work()
        work.shields += 1
    try:
        yield
    finally:
        with _work_lock:
            work.shields -= 1


def abort() -> bool:
    """Keep the work under way from ever committing. False if there is none that can be given up now."""
    with _work_lock:
        if _work is None or _work.committed or _work.shields:
            return False
        _work.aborted = True
        return True


def is_aborted() -> bool:
    with _work_lock:
        return bool(_work and _work.aborted and not _work.shields)


@contextmanager
def rescuing() -> Iterator[Callable[[], None] | None]:
    """Yield the rescue of the aborted work, if there is one. Meanwhile, no other thread can commit or leave it."""
    with _work_lock:
        yield _work.rescue if _work and is_aborted() else None


def wait_if_rescued() -> None:
    """Hold this thread while another saves the run, so that it changes no state."""
    with _work_lock:
        pass
