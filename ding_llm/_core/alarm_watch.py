"""Notices users' code that sets a time limit by `signal.alarm` off the main thread, where Python refuses it.

Code such as `try: verify(...) except Exception: return 0` would turn that refusal into a reward.
"""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from ding_llm.errors import InputError

from .call_hook import CallHook, report_calls


@dataclass(eq=False)
class AlarmWatch:
    refused_at: str | None = None
    """The stack of the first alarm that was refused."""

    def error(self, who: str, fix: str) -> InputError:
        error = InputError(
            f"{who} tried to set a time limit by signal.alarm, which works only on the main thread. {fix} "
            "For math-verify, call parse(..., parsing_timeout=None) and verify(..., timeout_seconds=None)."
        )
        error.add_note(f"It was here:\n{self.refused_at}")
        return error


_current: ContextVar[AlarmWatch] = ContextVar("alarm_watch")
_open: list[AlarmWatch] = []
_lock = threading.RLock()


@contextmanager
def watch_alarms() -> Iterator[AlarmWatch]:
    """Watch the block, and the tasks and threads that it starts. Our own threads also need `running_user_code`."""
    watch = AlarmWatch()
    token = _current.set(watch)
    with _lock:
        if not _open:
            _hook.install()
        _open.append(watch)
    try:
        yield watch
    finally:
        with _lock:
            _open.remove(watch)
            if not _open:
                _hook.uninstall()
        _current.reset(token)


def running_user_code() -> AbstractContextManager[None]:
    """Mark a block in which this thread runs users' code. Python 3.11 reports alarms only there."""
    return _hook.on_this_thread()


def _note_call(frame: FrameType) -> None:
    """Tell the watches of a call of `signal.signal`, if it is for an alarm that Python is about to refuse."""
    is_alarm = frame.f_locals["signalnum"] == getattr(signal, "SIGALRM", None)
    if not is_alarm or threading.current_thread() is threading.main_thread():
        return
    # A plain thread does not inherit the context, so it may belong to any of the open watches.
    own = _current.get(None)
    watches = [own] if own and own in _open else list(_open)
    for watch in watches:
        if watch.refused_at is None:
            watch.refused_at = "".join(traceback.format_stack(frame.f_back, 6)).rstrip()


report_calls(signal.signal, _note_call)
_hook = CallHook()
