"""The one signal handler.

A deferred signal waits for a block that is `interruptible`, or for the step's end. In a run that saves, it always waits
for the step's end, where a checkpoint is taken. A second Ctrl-C stops at once, but see `uninterrupted`.
"""

import functools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from ding_llm._core.kernel import in_kernel
from ding_llm.errors import Terminated

from . import watchdog, work

_DEFAULT_HANDLERS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


@dataclass
class _State:
    """Only the main thread changes it, as only that one runs handlers."""

    received: list[int] = field(default_factory=list)
    saves: bool = False
    interruptible: bool = False
    uninterrupted: bool = False


_state = _State()


@contextmanager
def deferred(saves: bool = False) -> Iterator[None]:
    """Put off Ctrl-C, and if the run `saves`, SIGTERM too. The block's end raises what is still `pending`.

    A handler of the program's own is left alone.
    """
    with ExitStack() as stack:
        handled = [signal.SIGINT, signal.SIGTERM] if saves else [signal.SIGINT]
        taken = [number for number in handled if _on_main_thread() and _has_default_handler(number)]
        if taken:
            _guard_forks()
        for number in taken:
            stack.callback(_forget, number)
            stack.callback(signal.signal, number, signal.signal(number, _receive))
        if signal.SIGTERM in taken:
            stack.enter_context(watchdog.watching(_has_sigterm))
            stack.enter_context(_hangup_as_sigterm())
        if saves:
            stack.enter_context(_flag("saves"))
        try:
            yield
        except KeyboardInterrupt:
            # SIGTERM aborts a step as KeyboardInterrupt, since an exit would count as a reward's failure.
            if signal.SIGTERM in taken and _has_sigterm():
                raise Terminated(watchdog.EXIT_CODE) from None
            raise
        if any(number in _state.received for number in taken) and (error := pending()):
            raise error


def pending() -> BaseException | None:
    """What the signal that has come would have ended the program with."""
    if _has_sigterm():
        return Terminated(watchdog.EXIT_CODE)
    return KeyboardInterrupt() if _state.received else None


@contextmanager
def interruptible() -> Iterator[None]:
    """Mark long work that can simply be done again."""
    with _flag("interruptible"):
        if _may_stop_now():
            stop_if_interrupted()
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Mark short work that SIGTERM waits for. A kernel outlives Ctrl-C, so there even a repeated one waits."""
    with ExitStack() as stack:
        if in_kernel():
            stack.enter_context(deferred())  # For work outside a run.
            stack.enter_context(_flag("uninterrupted"))
        stack.enter_context(work.unabortable())
        yield


def stop_if_interrupted() -> None:
    """Raise a deferred Ctrl-C now, unless it waits for a checkpoint."""
    if _state.received and _on_main_thread() and not (_state.saves or _state.uninterrupted):
        _stop()


def _receive(number: int, frame: Any) -> None:
    work.wait_if_rescued()
    is_repeated = bool(_state.received)
    _state.received.append(number)
    if number == signal.SIGINT and not _state.uninterrupted and (is_repeated or _may_stop_now()):
        _stop()
    if not is_repeated:
        with suppress(OSError):  # The reader of a pipe may have got the signal too.
            os.write(2, _notice(number))  # Not through logging, which the signal may have interrupted.
    if watchdog.abort_is_due.is_set():
        watchdog.abort_is_due.clear()
        if work.is_aborted():
            raise KeyboardInterrupt


def _notice(number: int) -> bytes:
    if number == signal.SIGTERM:
        return b"\nStopping, with a checkpoint of the last finished step.\n"
    if _state.saves:
        return b"\nStopping after this step, with a checkpoint. Interrupt again to give the step up.\n"
    return b"\nStopping as soon as that is safe. Interrupt again to stop at once.\n"


def _may_stop_now() -> bool:
    return _state.interruptible and not _state.saves and not work.is_committed()


def _stop() -> None:
    work.abort()
    raise KeyboardInterrupt


def _has_sigterm() -> bool:
    return signal.SIGTERM in _state.received


def _forget(number: int) -> None:
    _state.received = [other for other in _state.received if other != number]


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _has_default_handler(number: int) -> bool:
    return bool(signal.getsignal(number) == _DEFAULT_HANDLERS[number])


@contextmanager
def _flag(name: str) -> Iterator[None]:
    """Set a flag of the state for the block, if this is the main thread."""
    if not _on_main_thread():
        yield
        return
    before = getattr(_state, name)
    try:
        setattr(_state, name, True)
        yield
    finally:
        setattr(_state, name, before)


@contextmanager
def _hangup_as_sigterm() -> Iterator[None]:
    """Have a closed terminal stop the run as SIGTERM does. Under nohup the signal is ignored, and stays so."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_DFL:
        yield
        return
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def hang_up(number: int, frame: Any) -> None:
        for descriptor in terminals:  # Writing to them would raise, also while the run is saved.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGHUP, hang_up)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@functools.cache
def _guard_forks() -> None:
    """Give a fork the default handlers: it has nothing to save, and must not write to the parent's wakeup socket."""
    os.register_at_fork(
        before=functools.partial(_mask_sigterm, signal.SIG_BLOCK),
        after_in_parent=functools.partial(_mask_sigterm, signal.SIG_UNBLOCK),
        after_in_child=_restore_default_handlers,
    )


def _mask_sigterm(how: int) -> None:
    if signal.getsignal(signal.SIGTERM) is _receive:
        signal.pthread_sigmask(how, [signal.SIGTERM])


def _restore_default_handlers() -> None:
    for number, default in _DEFAULT_HANDLERS.items():
        if signal.getsignal(number) is _receive:
            signal.signal(number, default)
            signal.set_wakeup_fd(-1)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
