"""The stores in memory: a FIFO queue and priority replay, which threads and event loops of one process can share."""

import itertools
import threading
import time
from abc import abstractmethod
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import inf, isnan
from typing import Any, NamedTuple

from ..data import Experience
from ..data.experience import is_group
from ..errors import InputError
from ..log import Reminder
from .access import StoreReader, StoreWriter, wait_async
from .config import StorageConfig, StorageLike, storage_config
from .priority import PRIORITY_FUNC
from .store import BufferedData, Demand, References, Store


class _Entry(NamedTuple):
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

    def _entry(self, item: BufferedData, priority: float = 0.0) -> _Entry:
        version = inf if (known := item.version()) is None else known
        self._seniority, self._oldest = self._seniority - 1, min(self._oldest, version)
        return _Entry(priority, self._seniority, version, item)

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
    def _next(self) -> Iterable[_Entry]: ...

    @abstractmethod
    def _remove(self, count: int) -> list[BufferedData]: ...

    @abstractmethod
    def _keep(self, wanted: Callable[[_Entry], bool]) -> None: ...

    @abstractmethod
    def _size(self) -> int: ...


class AsyncQueue(QueueBuffer):
    """First in, first out. A put waits while it is full."""

    def __init__(self, capacity: int = 10_000) -> None:
        super().__init__(capacity)
        self._entries: deque[_Entry] = deque()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {"items": [each.item.state_dict() for each in self._entries], "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._entries = deque(self._entry(BufferedData.from_state_dict(each)) for each in state["items"])
            self._counts.clear()
            self._counts.update(state["counts"])

    def put_back(self, items: list[BufferedData]) -> None:
        with self._lock:
            self._entries.extendleft(map(self._entry, reversed(items)))

    def _fits(self, items: list[BufferedData]) -> bool:
        if len(items) > self.capacity:
            raise InputError(
                f"{len(items)} groups at once can never fit a queue of {self.capacity}. Raise its capacity."
            )
        return len(self._entries) + len(items) <= self.capacity

    def _add(self, items: list[BufferedData]) -> None:
        self._entries += [self._entry(each) for each in items]

    def _next(self) -> Iterable[_Entry]:
        return self._entries

    def _remove(self, count: int) -> list[BufferedData]:
        return [self._entries.popleft().item for _ in range(count)]

    def _keep(self, wanted: Callable[[_Entry], bool]) -> None:
        self._entries = deque(filter(wanted, self._entries))

    def _size(self) -> int:
        return len(self._entries)


class AsyncPriorityQueue(QueueBuffer):
    """The highest priority first, and the oldest among equals. A put never waits: the lowest priority makes room.

    A group that is handed out returns after `reuse_cooldown_time` seconds, with a new priority, until the queue closes.
    """

    def __init__(
        self,
        capacity: int = 10_000,
        reuse_cooldown_time: float | None = None,
        priority_fn: str = "linear_decay",
        priority_fn_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(capacity)
        self.reuse_cooldown_time, self.reuses = reuse_cooldown_time, reuse_cooldown_time is not None
        self.priority_fn = PRIORITY_FUNC.build(priority_fn, priority_fn_args or {})
        self._entries: list[_Entry] = []
        self._cooling: deque[tuple[float, BufferedData]] = deque()
        self._reminder = Reminder()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            now = time.monotonic()
            return {
                "items": [(each.priority, each.item.state_dict()) for each in reversed(self._entries)],
                "cooling": [(max(due - now, 0.0), item.state_dict()) for due, item in self._cooling],
                "priority_fn": getattr(self.priority_fn, "state_dict", dict)(),
                "counts": dict(self._counts),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            now, restore = time.monotonic(), BufferedData.from_state_dict
            self._entries = sorted(self._entry(restore(item), priority) for priority, item in state["items"])
            self._cooling = deque((now + left, restore(item)) for left, item in state["cooling"])
            if state["priority_fn"]:
                self.priority_fn.load_state_dict(state["priority_fn"])
            self._counts.clear()
            self._counts.update(state["counts"])

    def put_back(self, items: list[BufferedData]) -> None:
        with self._lock:
            for item in items if self.complete() or not self.reuses else ():  # Otherwise they return by themselves.
                for each in item.data:
                    each.info["use_count"] -= 1
                self._insert(item)

    def _fits(self, items: list[BufferedData]) -> bool:
        if not all(is_group(each.data) for each in items):
            raise InputError("Replay needs groups of experiences. Turn it off for other data.")
        return True

    def _add(self, items: list[BufferedData]) -> None:
        self._refresh(0)
        for item in items:
            self._insert(_copied(item))

    def _insert(self, item: BufferedData) -> None:
        priority, wanted = self.priority_fn(item.data)
        if isnan(priority):
            raise InputError("The priority function gave NaN, which cannot be ranked. Return a number.")
        if not wanted:
            self._counts["retired_groups"] += 1
            return
        if len(self._entries) >= self.capacity:
            lowest = self._entries[0].priority
            if priority < lowest:
                return self._evict(item)
            self._evict(self._entries.pop(bisect_right(self._entries, lowest, key=lambda each: each.priority) - 1).item)
        insort(self._entries, self._entry(item, priority))

    def _evict(self, item: BufferedData) -> None:
        self._counts["evicted_groups"] += 1
        if not item.data[0].info.get("use_count"):
            self._counts["evicted_unused_groups"] += 1
            self._reminder.warn("Replay is full, and dropped a group that was never used. Raise its capacity.")

    def _refresh(self, min_version: int) -> None:
        if self.complete():
            self._cooling.clear()
        while self._cooling and self._cooling[0][0] <= time.monotonic():
            self._insert(self._cooling.popleft()[1])
        super()._refresh(min_version)

    def _next(self) -> Iterable[_Entry]:
        return reversed(self._entries)

    def _remove(self, count: int) -> list[BufferedData]:
        items = [self._entries.pop().item for _ in range(count)]
        for item in items:
            self._counts["reused_groups"] += item.data[0].info.get("use_count", 0) > 0
            for each in item.data:
                each.info["use_count"] = each.info.get("use_count", 0) + 1
        if self.reuse_cooldown_time is None or self.complete():
            return items
        self._cooling += zip(itertools.repeat(time.monotonic() + self.reuse_cooldown_time), items, strict=False)
        return [_copied(each) for each in items]

    def _keep(self, wanted: Callable[[_Entry], bool]) -> None:
        self._entries = list(filter(wanted, self._entries))

    def _size(self) -> int:
        return len(self._entries)


def _copied(item: BufferedData) -> BufferedData:
    return BufferedData([each.copy() for each in item.data], dict(item.meta))


class QueueStorage(Store):
    """The queue that a config describes, and the copy of all that is put in it, if the config has a `path`."""

    def __init__(self, config: StorageLike) -> None:
        from .factory import open_log  # Which needs this module.

        self.config = storage_config(config)
        super().__init__(self.config.name or "in memory")
        self.queue = QueueBuffer.get_queue(self.config)
        self.queue.name, self.reuses = self.name, self.queue.reuses
        self._mirror = open_log(self.config.path, self.config.name or "experiences") if self.config.path else None

    async def put_batch(self, experiences: Sequence[Experience]) -> None:
        await StoreWriter(self.config, self).write_async(experiences)

    async def get_batch(self, batch_size: int, timeout: float, min_model_version: int = 0) -> list[Experience]:
        async def attempt() -> list[BufferedData]:
            items = self.take(Demand(batch_size, True, self.complete(), min_model_version))
            if not items and self.queue.stopped():
                raise StopAsyncIteration
            return items

        items = await wait_async(
            attempt, timeout, lambda: f"{self.name} got no batch of {batch_size} in {timeout:g} s."
        )
        return [row for item in items for row in item.rows()]

    def length(self) -> int:
        return self.count()

    def offer(self, items: list[BufferedData]) -> bool:
        return self.queue.offer(items, self._mirror)

    def put_back(self, items: list[BufferedData]) -> None:
        self.queue.put_back(items)

    def take(self, demand: Demand) -> list[BufferedData]:
        return self.queue.take(demand)

    def count(self, min_version: int = 0) -> int:
        return self.queue.count(min_version)

    def acquire(self) -> int:
        return self.queue.acquire()

    def release(self) -> int:
        return self.queue.release()

    def complete(self) -> bool:
        return self.queue.complete()

    def statistics(self) -> dict[str, int]:
        return self.queue.statistics()

    def disconnect(self) -> None:
        if self._mirror:
            self._mirror.disconnect()

    def state_dict(self) -> dict[str, Any]:
        return self.queue.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.queue.load_state_dict(state)


_shared: dict[str, QueueStorage] = {}
_shared_lock = threading.Lock()


def _named(config: StorageConfig) -> QueueStorage:
    with _shared_lock:
        storage = _shared[config.name] = _shared.get(config.name) or QueueStorage(config)
    for key in ("capacity", "replay_buffer", "path"):
        if key in config.model_fields_set and getattr(config, key) != getattr(storage.config, key):
            raise InputError(f"The queue {config.name!r} exists with another {key}. Use the same, or another name.")
    return storage


class QueueReader(StoreReader):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, _named(config))


class QueueWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, _named(config))
