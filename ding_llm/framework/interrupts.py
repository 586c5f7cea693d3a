"""Turns SIGTERM, SIGHUP and Ctrl-C into a stop with a checkpoint.

After SIGTERM, a step has a few seconds to end. Then it is aborted, and the step before it is saved. If even that does
not bring the main thread back, as from a call into C, another thread saves and ends the process.
"""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ding_llm._core import signals
from ding_llm.errors import Terminated

_GRACE_S = 3.0
_TERMINATED = 128 + signal.SIGTERM
_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_NOTICES: dict[int, bytes] = {
    signal.SIGINT: b"\nStopping after this step, with a checkpoint. Press Ctrl-C again to give the step up.\n",
    signal.SIGTERM: b"\nStopping, with a checkpoint of the last finished step.\n",
}
_received: list[int] = []
_abort_is_due = threading.Event()


def pending() -> BaseException | None:
    """What the signal that has come would have ended the program with."""
    if signal.SIGTERM in _received:
        return Terminated(_TERMINATED)
    return KeyboardInterrupt() if _received else None


@contextmanager
def deferred() -> Iterator[None]:
    """Put off the signals until the run can be saved. A handler of the program's own is left alone."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number, usual in _USUAL.items():
                if signal.getsignal(number) == usual:
                    stack.callback(_received.clear)
                    stack.callback(signal.signal, number, signal.signal(number, _receive))
                    if number == signal.SIGTERM:
                        stack.enter_context(_watching_for_sigterm())
                        stack.enter_context(_hangup_as_sigterm())
        try:
            yield
        except KeyboardInterrupt:  # SIGTERM aborts a step as this, since an exit would count as a reward's failure.
            if signal.SIGTERM not in _received:
                raise
            raise Terminated(_TERMINATED) from None
        if error := pending():
            raise error


def _receive(number: int, frame: Any) -> None:
    signals.wait_if_rescued()
    is_repeated = bool(_received)
    _received.append(number)
    if not is_repeated:
        with suppress(OSError):  # The reader of a pipe may have got the signal too.
            os.write(2, _NOTICES[number])  # Not through logging, which the signal may have interrupted.
    if number == signal.SIGINT and is_repeated:
        signals.abort()
        raise KeyboardInterrupt
    if _abort_is_due.is_set():
        _abort_is_due.clear()
        if signals.is_aborted():
            raise KeyboardInterrupt


@contextmanager
def _hangup_as_sigterm() -> Iterator[None]:
    """A closed terminal stops the run as SIGTERM does. Under nohup the signal is ignored, and stays so."""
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


@contextmanager
def _watching_for_sigterm() -> Iterator[None]:
    """Python runs a handler only when the main thread is back in Python, but writes to a wakeup socket at once."""
    reader, writer = socket.socketpair()
    run_ended = threading.Event()
    with reader, writer:
        writer.setblocking(False)
        reader.settimeout(_GRACE_S)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        if previous != -1:  # It is an event loop's, which needs it.
            signal.set_wakeup_fd(previous)
        watcher = threading.Thread(target=_watch, args=(reader, run_ended), name="sigterm-watcher", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            if previous == -1:
                signal.set_wakeup_fd(-1)
            run_ended.set()
            writer.send(b"\0")
            watcher.join()
            _abort_is_due.clear()


def _watch(reader: socket.socket, run_ended: threading.Event) -> None:
    while not run_ended.is_set() and signal.SIGTERM not in _received:
        with suppress(TimeoutError):
            if signal.SIGTERM in reader.recv(64):
                break
    while not run_ended.wait(_GRACE_S):
        if signals.is_aborted():
            with signals.rescuing() as save:
                if save:
                    _signal_main_thread()  # Should it come back after all, the handler holds it.
                    try:
                        save()
                    finally:
                        os._exit(_TERMINATED)
        elif signals.abort():
            _abort_is_due.set()
            _signal_main_thread()


def _signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _block_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _receive:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _receive:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_in_fork() -> None:
    """A fork has nothing to save, and its SIGTERM must not reach the parent's wakeup socket."""
    for number, usual in _USUAL.items():
        if signal.getsignal(number) is _receive:
            signal.signal(number, usual)
            signal.set_wakeup_fd(-1)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_restore_in_fork)
