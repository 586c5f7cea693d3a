"""Bounds the time from SIGTERM to the exit.

The step under way has a few seconds to end. Then it is aborted, and the step before it is saved. If even that does not
bring the main thread back, as from a call into C, the watchdog's thread saves and ends the process.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from . import work

EXIT_CODE = 128 + signal.SIGTERM
_GRACE_S = 3.0

abort_is_due = threading.Event()
"""Tells the signal handler to raise when it next runs."""


@contextmanager
def watching(has_sigterm: Callable[[], bool]) -> Iterator[None]:
    """Run the watchdog. It listens on a wakeup socket, as handlers wait until the main thread is back in Python."""
    reader, writer = socket.socketpair()
    run_ended = threading.Event()
    with reader, writer:
        writer.setblocking(False)
        reader.settimeout(_GRACE_S)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        if previous != -1:  # It is an event loop's, which needs it.
            signal.set_wakeup_fd(previous)
        arguments = (reader, run_ended, has_sigterm)
        watchdog = threading.Thread(target=_watch, args=arguments, name="sigterm-watchdog", daemon=True)
        watchdog.start()
        try:
            yield
        finally:
            if previous == -1:
                signal.set_wakeup_fd(-1)
            run_ended.set()
            writer.send(b"\0")
            watchdog.join()
            abort_is_due.clear()


def _watch(reader: socket.socket, run_ended: threading.Event, has_sigterm: Callable[[], bool]) -> None:
    while not run_ended.is_set() and not has_sigterm():
        with suppress(TimeoutError):
            if signal.SIGTERM in reader.recv(64):
                break
    while not run_ended.wait(_GRACE_S):
        if work.is_aborted():
            _rescue_and_exit()
        elif work.abort():
            abort_is_due.set()
            _signal_main_thread()


def _rescue_and_exit() -> None:
    with work.rescuing() as save:
        if save:
            _signal_main_thread()  # Should it come back after all, the handler holds it.
            try:
                save()
            finally:
                os._exit(EXIT_CODE)


def _signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
