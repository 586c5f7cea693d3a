"""The store in memory, which the threads and event loops of one process share by name."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ding_llm.buffer.access import StoreReader, StoreWriter, wait_async
from ding_llm.buffer.config import StorageConfig, StorageLike, storage_config
from ding_llm.data import Experience
from ding_llm.errors import InputError

from .queue_base import QueueBuffer
from .store import BufferedData, Demand, Store


class QueueStorage(Store):
    """The queue that a config describes, and the copy of all that is put in it, if the config has a `path`."""

    def __init__(self, config: StorageLike) -> None:
        from ding_llm.buffer.factory import open_log  # Which needs this module.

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
        return self.queue.state_dict() | ({"copy": self._mirror.mark()} if self._mirror else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.queue.load_state_dict(state)
        if self._mirror and "copy" in state:
            self._mirror.rewind(state["copy"])

    def _undo_point(self) -> Callable[[], None]:
        undo_queue, mark = self.queue._undo_point(), self._mirror and self._mirror.mark()

        def undo() -> None:
            undo_queue()
            if self._mirror and mark:
                self._mirror.rewind(mark)

        return undo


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
