"""DI-engine's `EventLoop`, over the events that a task uses."""

from collections.abc import Callable
from typing import Any, ClassVar

from .events import Events


class EventLoop:
    """Calls listeners in order, on a background thread. A listener's error is raised by the next `emit` or `stop`."""

    _named: ClassVar[dict[str, "EventLoop"]] = {}

    def __init__(self, name: str = "default") -> None:
        self._name = name
        self._events: Events = Events()
        self._is_active = True

    @classmethod
    def get_event_loop(cls, name: str = "default") -> "EventLoop":
        if name not in cls._named:
            cls._named[name] = cls(name)
        return cls._named[name]

    def on(self, event: str, fn: Callable[..., Any]) -> None:
        self._events.on(event, fn)

    def once(self, event: str, fn: Callable[..., Any]) -> None:
        self._events.on(event, fn, once=True)

    def off(self, event: str, fn: Callable[..., Any] | None = None) -> None:
        """`event` may hold wildcards."""
        self._events.off(event, fn)

    def emit(self, event: str, *args: Any, **kwargs: Any) -> None:
        self._events.raise_error()
        if self._is_active:
            self._events.emit(event, (args, kwargs))

    def listened(self, event: str) -> bool:
        return self._events.has_listener(event)

    def stop(self) -> None:
        """Delivers what has been emitted, and nothing after it."""
        self._is_active = False
        if self._named.get(self._name) is self:
            del self._named[self._name]
        self._events.close()
