"""Says what the run is waiting for, when that takes much longer than it did before."""

import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from .log import logger

_LONG_S = 30.0
_POLL_S = 0.5
_PACKAGE = Path(__file__).parents[1]
_LIBRARY_FOLDERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")),
        *(_PACKAGE, _PACKAGE.with_name("middleware"), _PACKAGE.with_name("policies")),
    )
)


@dataclass(eq=False)
class _Wait:
    name: str
    thread: int
    began: float
    report_after_s: float


_waits: list[_Wait] = []
_longest_s: dict[str, float] = {}
_reporter: threading.Thread | None = None


@contextmanager
def waiting_for(name: str) -> Iterator[None]:
    """Report the block once it has taken twice its longest time so far, and again whenever its time has doubled."""
    global _reporter
    if _reporter is None or not _reporter.is_alive():  # A fork has no threads.
        _reporter = threading.Thread(target=_report_forever, name="wait-reporter", daemon=True)
        _reporter.start()
    wait = _Wait(name, threading.get_ident(), time.monotonic(), max(_LONG_S, 2 * _longest_s.get(name, 0)))
    _waits.append(wait)
    try:
        yield
    finally:
        _waits.remove(wait)
    _longest_s[name] = max(_longest_s.get(name, 0), time.monotonic() - wait.began)


def forget_durations() -> None:
    """Begin a new task, whose middleware may take other times."""
    _longest_s.clear()


def _report_forever() -> None:
    while True:
        time.sleep(_POLL_S)
        waits = list(_waits)
        for thread in {wait.thread for wait in waits}:
            nested = [wait for wait in waits if wait.thread == thread]
            if overdue := [wait for wait in nested if time.monotonic() - wait.began >= wait.report_after_s]:
                seconds = time.monotonic() - overdue[-1].began
                for wait in nested:
                    wait.report_after_s = max(wait.report_after_s, 2 * (time.monotonic() - wait.began))
                names = " > ".join(wait.name for wait in nested)
                logger.info("Still waiting for %s, after %.0f s.%s", names, seconds, _user_code(thread))


def _user_code(thread: int) -> str:
    """Where the user's code is: on this thread, and on ours that run tools, environments and async code."""
    frames = sys._current_frames()  # noqa: SLF001
    helpers = [helper.ident or 0 for helper in threading.enumerate() if helper.name.startswith("ding-")]
    places = sorted({_innermost_user_line(frames[ident]) for ident in {thread, *helpers} & frames.keys()} - {""})
    return f" It is in {'; '.join(places[:3])}." if places else ""


def _innermost_user_line(innermost: FrameType) -> str:
    for frame, line in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        if file.startswith(f"{_PACKAGE / 'framework'}{os.sep}"):  # Further out is only the script that runs the task.
            break
        if not file.startswith((*_LIBRARY_FOLDERS, "<frozen")):
            return f"{frame.f_code.co_qualname} ({file}, line {line})"
    return ""
