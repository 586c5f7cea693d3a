"""Paces calls to a server: how many run at once, and how long to wait when it answers that it is busy."""

import asyncio
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

# Too Many Requests and Service Unavailable, the two errors for which HTTP defines Retry-After.
_BUSY = (429, 503)
_FIRST_WAIT_S = 0.25
_LONGEST_BACKOFF_S = 30.0
MAX_RETRY_AFTER_S = 600.0
MAX_FRUITLESS_ROUNDS = 10


class NotCalledError(Exception):
    """The call was held back, as the server had just refused another."""


class Gate:
    """Lets `limit` async calls run at once, and no call begin once the server has refused one."""

    def __init__(self, limit: int) -> None:
        self._slots = asyncio.Semaphore(limit)
        self._closed = False

    def call(self, fn: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """The function's result. If that is awaitable, it waits for its turn."""
        with self._passing():
            result = fn(**arguments)
        return self._in_turn(result) if inspect.isawaitable(result) else result

    async def _in_turn(self, work: Awaitable[Any]) -> Any:
        try:
            async with self._slots:
                with self._passing():
                    return await work
        finally:
            if inspect.iscoroutine(work):  # Python warns of one that never began.
                work.close()

    @contextmanager
    def _passing(self) -> Iterator[None]:
        if self._closed:
            raise NotCalledError
        try:
            yield
        except Exception as error:
            if retry_after(error) is not None:
                self._closed = True
            raise


def backoff(fruitless_rounds: int) -> float:
    """Seconds to wait after so many rounds in a row in which every call was refused. Jitter sets processes apart."""
    return min(_FIRST_WAIT_S * 2.0**fruitless_rounds, _LONGEST_BACKOFF_S) * random.SystemRandom().uniform(1, 1.25)


def retry_after(error: object) -> float | None:
    """The seconds that a busy server asks for, or 0 if it names none. None for anything but such an error.

    It reads the errors of urllib, requests, httpx, aiohttp and the clients that are built on them.
    """
    errors = [error] if isinstance(error, Exception) else []
    waits = []
    for current in errors:  # The list grows by the errors that each one wraps.
        response = getattr(current, "response", None)
        if _is_busy(current) or _is_busy(response):
            waits.append(_seconds_asked(getattr(current, "headers", None) or getattr(response, "headers", None)))
        wrapped = current.exceptions if isinstance(current, ExceptionGroup) else [current.__cause__]
        errors += [inner for inner in wrapped if isinstance(inner, Exception) and inner not in errors]
    return max(waits, default=None)


def _is_busy(holder: object) -> bool:
    statuses = (getattr(holder, name, None) for name in ("status_code", "status", "code"))
    return next((status for status in statuses if isinstance(status, int)), None) in _BUSY


def _seconds_asked(headers: Any) -> float:
    """What Retry-After says. A date counts from the server's own `Date`, as its clock may differ from ours."""
    values = {name.lower(): value for name, value in headers.items()} if hasattr(headers, "items") else {}
    asked = str(values.get("retry-after", ""))
    with suppress(ValueError):
        return max(0.0, float(asked))
    until = _date(asked)
    now = _date(str(values.get("date", ""))) or datetime.now(UTC)
    return max(0.0, (until - now).total_seconds()) if until else 0.0


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
