"""The queues with methods that wait, and the readers and writers that share one by name within a process."""

import threading
from collections.abc import Sequence
from typing import Any

from ding_llm.buffer.factory import open_log
from ding_llm.buffer.stores.queue import FifoQueue, QueueStore
from ding_llm.buffer.stores.replay import ReplayQueue
from ding_llm.buffer.stores.store import BufferedData, Demand, Store
from ding_llm.data import Experience
from ding_llm.errors import InputError

from .access import StoreReader, StoreWriter, wait_async
from .config import StorageConfig, StorageLike, storage_config


class QueueBuffer(QueueStore):
    """A queue whose `put` waits for room, and whose `get` waits for an item."""

    _min_version = 0

    @staticmethod
    def get_queue(config: StorageLike) -> "QueueBuffer":
        config = storage_config(config)
        replay = config.replay_buffer
        if not replay.enable:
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

        (item,) = await wait_async(attempt, timeout, lambda: f"The queue stayed empty for {timeout:g} s.")
        return item.data

    async def close(self) -> None:
        self._writers.add(-self._writers.count)

    async def set_min_model_version(self, min_model_version: int) -> None:
        self._min_version = min_model_version

    def qsize(self) -> int:
        return self.count()

    def stopped(self) -> bool:
        with self._lock:
            return self.complete() and not self.count()


class AsyncQueue(FifoQueue, QueueBuffer):
    """First in, first out. A put waits while it is full."""


class AsyncPriorityQueue(ReplayQueue, QueueBuffer):
    """The highest priority first, with replay. A put never waits."""


class QueueStorage(Store):
    """The `queue` that a config describes. If the config has a `path`, that gets a copy of all that is put in."""

    def __init__(self, config: StorageLike) -> None:
        self.config = storage_config(config)
        super().__init__(self.config.name or "in memory")
        self.queue = QueueBuffer.get_queue(self.config)
        self.queue.name = self.name
        self.reuses = self.queue.reuses
        if self.config.path:
            self.queue.mirror = open_log(self.config.path, self.config.name or "experiences")

    async def put_batch(self, experiences: Sequence[Experience]) -> None:
        await StoreWriter(self.config, self).write_async(experiences)

    async def get_batch(self, batch_size: int, timeout: float, min_model_version: int = 0) -> list[Experience]:
        async def attempt() -> list[BufferedData]:
            items = self.take(Demand(batch_size, in_rows=True, partial=self.complete(), min_version=min_model_version))
            if not items and self.queue.stopped():
                raise StopAsyncIteration
            return items

        items = await wait_async(
            attempt, timeout, lambda: f"{self.name} got no batch of {batch_size} in {timeout:g} s."
        )
        return [row for item in items for row in item.rows()]

    def length(self) -> int:
        return self.count()

    # As a store, it is its queue.

    def offer(self, items: list[BufferedData]) -> bool:
        return self.queue.offer(items)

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
        self.queue.disconnect()

    def state_dict(self) -> dict[str, Any]:
        return self.queue.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.queue.load_state_dict(state)

    def hand_over(self, successor: Store) -> bool:
        return self.queue.hand_over(successor.queue if isinstance(successor, QueueStorage) else successor)


_storages_by_name: dict[str, QueueStorage] = {}
_storages_lock = threading.Lock()


def _shared_storage(config: StorageConfig) -> QueueStorage:
    with _storages_lock:
        if config.name not in _storages_by_name:
            _storages_by_name[config.name] = QueueStorage(config)
        storage = _storages_by_name[config.name]
    for key in ("capacity", "replay_buffer", "path"):
        if key in config.model_fields_set and getattr(config, key) != getattr(storage.config, key):
            raise InputError(f"The queue {config.name!r} exists with another {key}. Use the same, or another name.")
    return storage


class QueueReader(StoreReader):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, _shared_storage(config))


class QueueWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, _shared_storage(config))
