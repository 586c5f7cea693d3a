"""Readers and writers, which add waiting, sync or async, to any store."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

from ding_llm.buffer.stores.store import BufferedData, Demand, Store, as_items
from ding_llm.errors import InputError
from ding_llm.storage.codec import gathered

from .config import StorageConfig

_T = TypeVar("_T")


def _pauses(seconds: float, failure: Callable[[], str]) -> Iterator[float]:
    """Growing pauses between attempts, and then a `TimeoutError`.

    Polling works alike across threads, event loops and processes, and a cancelled wait has taken nothing.
    """
    deadline = time.monotonic() + seconds
    pause = 0.001
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(2 * pause, 0.05)
    raise TimeoutError(failure())


def wait(attempt: Callable[[], _T], seconds: float, failure: Callable[[], str]) -> _T:
    """The first result of `attempt` that is true."""
    pauses = _pauses(seconds, failure)
    while not (result := attempt()):
        time.sleep(next(pauses))
    return result


async def wait_async(attempt: Callable[[], Awaitable[_T]], seconds: float, failure: Callable[[], str]) -> _T:
    pauses = _pauses(seconds, failure)
    while not (result := await attempt()):
        await asyncio.sleep(next(pauses))
    return result


class BufferReader(ABC):
    """The end of the data is `StopIteration`, or `StopAsyncIteration`. A reader can be iterated, and used in `with`."""

    def __init__(self, config: StorageConfig) -> None:
        self.config = config

    @abstractmethod
    def read(self, batch_size: int | None = None) -> list[Any]: ...

    @abstractmethod
    async def read_async(self, batch_size: int | None = None) -> list[Any]: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self, failed: bool = False) -> None:  # noqa: B027
        """Stop reading. With `failed`, SQL offers the last batch again."""

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.read, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        self.close(failed=kind is not None)

    def _batch_size(self, batch_size: int | None) -> int:
        size = self.config.batch_size if batch_size is None else batch_size
        if size is None or size < 1:
            raise InputError(f"A read needs a batch size of at least 1, not {size}. Pass one, or set batch_size.")
        return size


class BufferWriter(ABC):
    @abstractmethod
    def write(self, data: Sequence[Any]) -> None:
        """Store all of `data`, or none of it. Experiences are stored as whole groups."""

    @abstractmethod
    async def write_async(self, data: Sequence[Any]) -> None: ...

    @abstractmethod
    async def acquire(self) -> int:
        """Keep the store open, and return how many writers do."""

    @abstractmethod
    async def release(self) -> int:
        """Return how many writers remain. With none, the store closes. This writer cannot be used again."""


class StoreReader(BufferReader):
    """Reads whole groups until it has `batch_size` experiences. Once the store is closed, the last batch may be short.

    Each read acknowledges the batch before it.
    """

    def __init__(self, config: StorageConfig, store: Store) -> None:
        super().__init__(config)
        self.store = store
        self._held: list[BufferedData] = []  # Taken, but not yet returned: the read may have been cancelled.
        self._lock = threading.RLock()

    def read(self, batch_size: int | None = None, min_model_version: int = 0) -> list[Any]:
        demand = Demand(self._batch_size(batch_size), in_rows=True, min_version=min_model_version)
        while True:
            outcome = wait(
                lambda: self._fetch(demand), self.config.max_read_timeout, lambda: self._timeout_message(demand)
            )
            if rows := self._hand_over():
                return rows
            if outcome == "end":
                raise StopIteration

    async def read_async(self, batch_size: int | None = None, min_model_version: int = 0) -> list[Any]:
        demand = Demand(self._batch_size(batch_size), in_rows=True, min_version=min_model_version)
        while True:
            outcome = await wait_async(
                lambda: asyncio.to_thread(self._fetch, demand),
                self.config.max_read_timeout,
                lambda: self._timeout_message(demand),
            )
            if rows := self._hand_over():
                return rows
            if outcome == "end":
                raise StopAsyncIteration

    def close(self, failed: bool = False) -> None:
        with self._lock:
            if not failed and not self._held:
                self.store.acknowledge()
            self.store.put_back(self._held)
            self._held = []
            self.store.disconnect()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            # A plain copy, so that loading it resets all of a shared table's readers, whichever of them loads it.
            return {"store": gathered(self.store.state_dict()), "held": [item.state_dict() for item in self._held]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self.store.load_state_dict(state["store"])
            self._held = [BufferedData.from_state_dict(item) for item in state["held"]]

    def _fetch(self, demand: Demand) -> Literal["batch", "end"] | None:
        """Try once to get hold of a batch. None means that it has to wait."""
        with self._lock:
            if not self._held:
                self.store.acknowledge()
                self._held = self.store.take(demand)
            if not self._held and self.store.complete():
                self._held = self.store.take(demand._replace(partial=True))
                if not self._held:
                    self.store.check_end()
                    return "end"
            return "batch" if self._held else None

    def _hand_over(self) -> list[Any]:
        with self._lock:
            items = self._held
            self._held = []
        return [row for item in items for row in item.rows()]

    def _timeout_message(self, demand: Demand) -> str:
        return (
            f"The store {self.store.name} did not get {demand.size} experiences in {self.config.max_read_timeout:g} s. "
            "What it has is still there. Check its writers and its capacity, or raise max_read_timeout."
        )


class StoreWriter(BufferWriter):
    """Writes whole groups, and waits for room up to `max_read_timeout`."""

    def __init__(self, config: StorageConfig, store: Store) -> None:
        self.config = config
        self.store = store
        self._acquired = self._released = False

    def write(self, data: Sequence[Any]) -> None:
        items = self._items(data)
        wait(lambda: self.store.offer(items), self.config.max_read_timeout, self._timeout_message)

    async def write_async(self, data: Sequence[Any]) -> None:
        items = self._items(data)
        await wait_async(
            lambda: asyncio.to_thread(self.store.offer, items), self.config.max_read_timeout, self._timeout_message
        )

    async def acquire(self) -> int:
        self._require_unreleased()
        if self._acquired:
            raise RuntimeError("This writer has acquired its store already. Get another writer.")
        count = await asyncio.to_thread(self.store.acquire)
        self._acquired = True
        return count

    async def release(self) -> int:
        self._require_unreleased()
        if not self._acquired:  # It must not give up the hold of another writer.
            await self.acquire()
        self._released = True
        return await asyncio.to_thread(self.store.release)

    def _items(self, data: Sequence[Any]) -> list[BufferedData]:
        self._require_unreleased()
        return as_items(data)

    def _require_unreleased(self) -> None:
        if self._released:
            raise RuntimeError("This writer has been released. Get another with get_buffer_writer.")

    def _timeout_message(self) -> str:
        return (
            f"The store {self.store.name} stayed full for {self.config.max_read_timeout:g} s, so nothing was written. "
            "Check its readers, or raise its capacity."
        )
