"""What the two queues share: waiting, closing, and dropping stale groups."""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from math import inf
from typing import Any, NamedTuple

from ding_llm.buffer.access import wait_async
from ding_llm.buffer.config import StorageLike, storage_config

from .store import BufferedData, Demand, References, Store


class Entry(NamedTuple):
    priority: float
    seniority: int
    """Falls with each put, so that among equal priorities the oldest sorts last and leaves first."""
    version: float
    item: BufferedData


class QueueBuffer(Store):
    """Capacity and size count items. One below the minimum model version is dropped and counted."""

    def __init__(self, capacity: int) -> None:
        super().__init__("in memory")
        self.capacity = capacity
        self._lock = threading.RLock()
        self._references = References()
        self._min_version = 0
        self._oldest = inf  # No entry has a lower version.
        self._seniority = 0

    @staticmethod
    def get_queue(config: StorageLike) -> "QueueBuffer":
        from .memory import AsyncPriorityQueue, AsyncQueue  # Which derive from this class.

        config = storage_config(config)
        if not (replay := config.replay_buffer).enable:
            return AsyncQueue(config.capacity)
        return AsyncPriorityQueue(
            config.capacity, replay.reuse_cooldown_time, replay.priority_fn, replay.priority_fn_args
        )

    async def put(self, item: Sequence[Any], timeout: float = 1800) -> None:
        async def attempt() -> bool:
            return self.offer([BufferedData(item)] if len(item) else [])

        await wait_async(attempt, timeout, lambda: f"The queue stayed full for {timeout:g} s.")

    async def get(self, timeout: float = 1800) -> Any:
        async def attempt() -> list[BufferedData]:
            items = self.take(Demand(1, min_version=self._min_version))
            if not items and self.stopped():
                raise StopAsyncIteration
            return items

        return (await wait_async(attempt, timeout, lambda: f"The queue stayed empty for {timeout:g} s."))[0].data

    async def close(self) -> None:
        self._references.add(-self._references.count)

    async def set_min_model_version(self, min_model_version: int) -> None:
        self._min_version = min_model_version

    def qsize(self) -> int:
        return self.count()

    def stopped(self) -> bool:
        with self._lock:
            return self.complete() and not self.count()

    def offer(self, items: list[BufferedData], mirror: Store | None = None) -> bool:
        with self._lock:
            if self.complete():
                raise self._closed_error()
            if fits := self._fits(items):
                if mirror:  # First, as it may fail.
                    mirror.offer(items)
                self._add(items)
            return fits

    def take(self, demand: Demand) -> list[BufferedData]:
        with self._lock:
            self._refresh(demand.min_version)
            return self._remove(demand.items_needed(len(each.item.rows()) for each in self._next()))

    def count(self, min_version: int = 0) -> int:
        with self._lock:
            self._refresh(min_version)
            return self._size()

    def acquire(self) -> int:
        with self._lock:
            return self._references.add(1)

    def release(self) -> int:
        with self._lock:
            return self._references.add(-1)

    def complete(self) -> bool:
        return self._references.closed

    def _undo_point(self) -> Callable[[], None]:
        """Copies no groups, as it is taken at every step."""
        with self._lock:
            kinds = list | deque | dict | int | float
            before = {name: copy(value) for name, value in vars(self).items() if isinstance(value, kinds)}
        return lambda: vars(self).update(before)

    def _entry(self, item: BufferedData, priority: float = 0.0) -> Entry:
        version = inf if (known := item.version()) is None else known
        self._seniority, self._oldest = self._seniority - 1, min(self._oldest, version)
        return Entry(priority, self._seniority, version, item)

    def _refresh(self, min_version: int) -> None:
        if min_version > self._oldest:
            before = self._size()
            self._keep(lambda entry: entry.version >= min_version)
            self._counts["stale_groups"] += before - self._size()
            self._oldest = min_version

    @abstractmethod
    def _fits(self, items: list[BufferedData]) -> bool: ...

    @abstractmethod
    def _add(self, items: list[BufferedData]) -> None: ...

    @abstractmethod
    def _next(self) -> Iterable[Entry]: ...

    @abstractmethod
    def _remove(self, count: int) -> list[BufferedData]: ...

    @abstractmethod
    def _keep(self, wanted: Callable[[Entry], bool]) -> None: ...

    @abstractmethod
    def _size(self) -> int: ...
