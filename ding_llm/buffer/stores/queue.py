"""Stores in memory: what all queues share, and the one that is first in, first out."""

import threading
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable
from math import inf
from typing import Any, NamedTuple

from ding_llm._core.log import logger
from ding_llm.errors import InputError
from ding_llm.storage.codec import DeferredList

from .store import BufferedData, Demand, Store, WriterCount


class Entry(NamedTuple):
    """An item in a queue. A queue never changes one, so a state may share it."""

    priority: float
    seniority: int
    """Falls with each put, so that among equal priorities the oldest sorts last and leaves first."""
    version: float
    item: BufferedData


class QueueStore(Store):
    """A queue that threads can share. A subclass keeps the entries, and decides their order.

    Capacity and size count items. An item below the minimum version of a read is dropped and counted.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__("in memory")
        self.capacity = capacity
        self.mirror: Store | None = None
        """A store that gets a copy of all that is put in."""
        self._lock = threading.RLock()
        self._writers = WriterCount()
        self._oldest_version = inf  # A lower bound, which saves looking for stale entries at every read.
        self._seniority = 0

    def offer(self, items: list[BufferedData]) -> bool:
        with self._lock:
            if self.complete():
                raise self._closed_error()
            if not self._fits(items):
                return False
            if self.mirror:  # First, as it may fail.
                self.mirror.offer(items)
            self._add(items)
            return True

    def take(self, demand: Demand) -> list[BufferedData]:
        with self._lock:
            self._refresh(demand.min_version)
            return self._pop(demand.items_needed(len(entry.item.rows()) for entry in self._in_order()))

    def count(self, min_version: int = 0) -> int:
        with self._lock:
            self._refresh(min_version)
            return self._size()

    def acquire(self) -> int:
        with self._lock:
            return self._writers.add(1)

    def release(self) -> int:
        with self._lock:
            return self._writers.add(-1)

    def complete(self) -> bool:
        return self._writers.closed

    def disconnect(self) -> None:
        if self.mirror:
            self.mirror.disconnect()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            state = self._contents() | {"counts": dict(self._counts)}
            if self.mirror:
                state["copy"] = self.mirror.mark()
            return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._load_contents(state)
            self._counts = Counter(state["counts"])
            # The entries may have been made by another queue.
            self._seniority = min((entry.seniority for entry in self._in_order()), default=0)
            self._oldest_version = min((entry.version for entry in self._in_order()), default=inf)
            if self.mirror and "copy" in state:
                self.mirror.rewind(state["copy"])

    def hand_over(self, successor: Store) -> bool:
        if type(successor) is type(self) and not successor.count():
            state = self.state_dict()
            state.pop("copy", None)
            successor.load_state_dict(state)
            return True
        if left := self.count():
            logger.warning("%d groups are left behind in the earlier buffer, which is of another kind.", left)
        return False

    def _new_entry(self, item: BufferedData, priority: float = 0.0) -> Entry:
        item_version = item.version()
        version = inf if item_version is None else item_version
        self._seniority -= 1
        self._oldest_version = min(self._oldest_version, version)
        return Entry(priority, self._seniority, version, item)

    def _refresh(self, min_version: int) -> None:
        """Drop the entries that have gone stale."""
        if min_version > self._oldest_version:
            before = self._size()
            self._keep_only(lambda entry: entry.version >= min_version)
            self._counts["stale_groups"] += before - self._size()
            self._oldest_version = min_version

    @abstractmethod
    def _fits(self, items: list[BufferedData]) -> bool:
        """Whether there is room for the items now. Raises if there never will be."""

    @abstractmethod
    def _add(self, items: list[BufferedData]) -> None: ...

    @abstractmethod
    def _in_order(self) -> Iterable[Entry]:
        """The entries, in the order in which they would be handed out."""

    @abstractmethod
    def _pop(self, count: int) -> list[BufferedData]:
        """Hand out the next `count` items."""

    @abstractmethod
    def _keep_only(self, wanted: Callable[[Entry], bool]) -> None: ...

    @abstractmethod
    def _size(self) -> int: ...

    @abstractmethod
    def _contents(self) -> dict[str, Any]:
        """The subclass's part of the state."""

    @abstractmethod
    def _load_contents(self, state: dict[str, Any]) -> None: ...


class FifoQueue(QueueStore):
    """First in, first out. It takes no more while it is full."""

    def __init__(self, capacity: int = 10_000) -> None:
        super().__init__(capacity)
        self._entries: deque[Entry] = deque()

    def put_back(self, items: list[BufferedData]) -> None:
        with self._lock:
            self._entries.extendleft(map(self._new_entry, reversed(items)))

    def _fits(self, items: list[BufferedData]) -> bool:
        if len(items) > self.capacity:
            raise InputError(
                f"{len(items)} groups at once can never fit a queue of {self.capacity}. Raise its capacity."
            )
        return len(self._entries) + len(items) <= self.capacity

    def _add(self, items: list[BufferedData]) -> None:
        self._entries += [self._new_entry(item) for item in items]

    def _in_order(self) -> Iterable[Entry]:
        return self._entries

    def _pop(self, count: int) -> list[BufferedData]:
        return [self._entries.popleft().item for _ in range(count)]

    def _keep_only(self, wanted: Callable[[Entry], bool]) -> None:
        self._entries = deque(filter(wanted, self._entries))

    def _size(self) -> int:
        return len(self._entries)

    def _contents(self) -> dict[str, Any]:
        return {"items": DeferredList(tuple(self._entries), _saved_entry)}

    def _load_contents(self, state: dict[str, Any]) -> None:
        saved = state["items"]
        if isinstance(saved, DeferredList):
            self._entries = deque(saved.items)
        else:
            self._entries = deque(self._new_entry(BufferedData.from_state_dict(item)) for item in saved)


def _saved_entry(entry: Entry) -> dict[str, Any]:
    return entry.item.state_dict()
