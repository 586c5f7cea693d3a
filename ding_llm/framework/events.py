"""Events within one process: delivered in order, exactly once, on one background thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from math import isinf
from typing import Any, NamedTuple, TypeAlias

Payload: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class _Listener(NamedTuple):
    event: str
    fn: Callable[..., Any]
    once: bool


class Events:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._local = threading.local()
        self._thread = ThreadPoolExecutor(1, "ding-events", lambda: setattr(self._local, "is_listener", True))
        self._listeners: list[_Listener] = []
        self._waiters: dict[Future[Payload], str] = {}
        self._errors: list[BaseException] = []
        self._last: Future[None] | None = None
        self._interrupted = False

    def on(self, event: str, fn: Callable[..., Any], once: bool = False) -> None:
        with self._lock:
            self._listeners.append(_Listener(event, fn, once))

    def off(self, pattern: str, fn: Callable[..., Any] | None = None) -> None:
        with self._lock:
            self._listeners = [
                listener
                for listener in self._listeners
                if not (
                    (listener.event == pattern or fnmatchcase(listener.event, pattern)) and fn in (None, listener.fn)
                )
            ]

    def has_listener(self, event: str) -> bool:
        return any(listener.event == event for listener in self._listeners)

    def emit(self, event: str, payload: Payload) -> None:
        # The audience is fixed now, so a later listener never hears this event.
        with self._lock:
            listeners = [listener.fn for listener in self._listeners if listener.event == event]
            self._listeners = [
                listener for listener in self._listeners if not (listener.once and listener.event == event)
            ]
            waiters = [waiter for waiter, awaited in self._waiters.items() if awaited == event]
            if listeners or waiters:
                self._last = self._thread.submit(self._deliver, listeners, waiters, payload)

    def wait_for(self, event: str, timeout: float) -> Payload:
        if self._in_listener:
            raise RuntimeError("A listener cannot call wait_for(): it would block the thread that delivers events.")
        waiter: Future[Payload] = Future()
        with self._lock:
            self._waiters[waiter] = event
            if self._interrupted:
                self._release_waiters()
        try:
            return waiter.result(None if isinf(timeout) else timeout)
        except TimeoutError:
            raise TimeoutError(f"Event {event!r} did not come within {timeout} s.") from None
        finally:
            with self._lock:
                self._waiters.pop(waiter, None)

    def interrupt(self) -> None:
        """Fail every wait, present and future, until `rearm`: what would have emitted the event is gone."""
        with self._lock:
            self._interrupted = True
            self._release_waiters()

    def rearm(self) -> None:
        self._interrupted = False

    def drain(self) -> None:
        """Wait until all is delivered, including what listeners emit in turn."""
        while not self._in_listener and (last := self._last) is not None:
            last.result()
            if last is self._last:
                break

    def raise_error(self) -> None:
        """Raise the first error of a listener since the last call."""
        with self._lock:
            errors, self._errors = self._errors, []
        if errors:
            for other in errors[1:]:
                errors[0].add_note(f"Another listener failed too: {other!r}")
            raise errors[0]

    def close(self) -> None:
        self.drain()
        self._thread.shutdown(wait=not self._in_listener)
        self.raise_error()

    @property
    def _in_listener(self) -> bool:
        return getattr(self._local, "is_listener", False)

    def _release_waiters(self) -> None:
        for waiter, event in self._waiters.items():
            waiter.set_exception(RuntimeError(f"Gave up waiting for {event!r}: the task failed or stopped."))
        self._waiters.clear()

    def _deliver(self, listeners: list[Callable[..., Any]], waiters: list[Future[Payload]], payload: Payload) -> None:
        for fn in listeners:
            try:
                fn(*payload[0], **payload[1])
            except BaseException as error:
                with self._lock:
                    self._errors.append(error)
        with self._lock:
            for waiter in waiters:
                if self._waiters.pop(waiter, None) is not None:
                    waiter.set_result(payload)
