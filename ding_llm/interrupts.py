"""Puts off SIGTERM and the first Ctrl-C until the run can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .errors import Terminated

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received: list[int] = []


def pending() -> BaseException | None:
    """What the signal that has come would have ended the program with."""
    if not _received:
        return None
    return KeyboardInterrupt() if _received[0] == signal.SIGINT else Terminated(128 + signal.SIGTERM)


@contextmanager
def deferred() -> Iterator[None]:
    """A handler of the program's own is left alone, and a second Ctrl-C is not put off."""
    owner = os.getpid()

    def note(number: int, frame: Any) -> None:
        if os.getpid() != owner or (_received and number == signal.SIGINT):  # A fork has nothing to save.
            signal.signal(number, _USUAL[number])
            return signal.raise_signal(number)
        _received.append(number)
        # Not through logging, which the signal may have interrupted.
        os.write(2, b"\nStopping after this step, with a checkpoint. Press Ctrl-C to stop at once, without one.\n")

    with ExitStack() as stack:
        for number, usual in _USUAL.items() if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == usual:
                stack.callback(_received.clear)
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield
        if error := pending():
            raise error
