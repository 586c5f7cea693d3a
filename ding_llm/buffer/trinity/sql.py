"""The tables of a `StorageConfig`: rollouts, which readers share, and datasets, which each reads in order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import sqlalchemy as sa

from ding_llm._core.image_refs import resolved
from ding_llm._core.log import logger
from ding_llm.buffer.stores.sql_client import SQLClient
from ding_llm.buffer.stores.sql_engine import advisory_lock, retrying
from ding_llm.buffer.stores.sql_images import in_table, insert_images
from ding_llm.buffer.stores.sql_rollouts import SQLRolloutStore
from ding_llm.buffer.stores.store import BufferedData, Demand, Store
from ding_llm.config.schema import BufferConfig, DataConfig
from ding_llm.data.readers import Part, read_rows
from ding_llm.data.records import from_bytes
from ding_llm.data.stored_images import FindImage, NamedImages
from ding_llm.errors import InputError

from .access import StoreReader, StoreWriter
from .config import StorageConfig, StorageLike, storage_config
from .formatters import TaskFormatter, experience_formatter


def _table_settings(config: StorageConfig) -> BufferConfig:
    return BufferConfig(
        name=config.name,
        path=config.path,
        lease_seconds=config.lease_seconds,
        wait_for_rewards=config.wait_for_rewards,
        max_retry_times=config.max_retry_times,
        max_retry_interval=config.max_retry_interval,
        replay=config.replay_buffer,
    )


class _ConfiguredTable(Store):
    """The methods that Trinity-RFT has on every table."""

    config: StorageConfig

    @classmethod
    def load_from_dataset(cls, dataset: Any, config: StorageLike) -> Self:
        """Insert all rows of a dataset: examples and pairs formatted, problems as they are."""
        storage = cls(config)  # type: ignore[arg-type]
        name, rows = read_rows(
            dataset,
            Part(storage.config.split, storage.config.subset_name),
            data=DataConfig(image_key=storage.config.format.image_key),
        )
        if storage.config.schema_type is None:
            TaskFormatter(storage.config).format_rows(name, rows)  # Refuses bad rows before any is stored.
            data: Sequence[Any] = [row for _, row in rows]
        else:
            data = experience_formatter(storage.config).format_rows(name, rows)
        storage.acquire()
        try:
            storage.offer([BufferedData(item) for item in data])
        finally:
            storage.release()
        return storage

    def write(self, data: Sequence[Any]) -> None:
        StoreWriter(self.config, self).write(data)

    def read(self, batch_size: int | None = None, min_model_version: int = 0) -> list[Any]:
        return StoreReader(self.config, self).read(batch_size, min_model_version)


class SQLRolloutStorage(SQLRolloutStore, _ConfiguredTable):
    """Rollouts, which are leased to one reader at a time."""

    def __init__(self, config: StorageLike) -> None:
        self.config = storage_config(config)
        super().__init__(_table_settings(self.config))


class SQLStorage(SQLClient, _ConfiguredTable):
    """A dataset in a table. Each client reads it by a cursor of its own, in the order of writing."""

    def __init__(self, config: StorageLike) -> None:
        self.config = storage_config(config)
        super().__init__(_table_settings(self.config), self.config.schema_type)
        self.cursor = self.config.index

    def offer(self, items: list[BufferedData]) -> bool:
        images = NamedImages()
        rows = self._rows_for(items, images)

        def insert(connection: sa.Connection) -> None:
            self._require_open(connection)
            # Otherwise a reader's cursor could pass a lower id that commits later.
            advisory_lock(connection, self._table_name)
            insert_images(connection, self._table, images)
            if rows:
                connection.execute(self._table.insert(), rows)

        self._transaction(insert, idempotent=False)
        return True

    def take(self, demand: Demand) -> list[BufferedData]:
        with self._lock:
            query = sa.select(self._table).where(self._table.c.id > self.cursor).order_by(self._table.c.id)
            rows = self._transaction(lambda connection: connection.execute(query.limit(demand.size)).all())
            if not rows or (len(rows) < demand.size and not demand.partial):
                return []
            items = self._transaction(lambda connection: self._items_of(rows, in_table(connection, self._table)))
            self.cursor = rows[-1].id
            return items

    def count(self, min_version: int = 0) -> int:
        return self._count_rows(self._table.c.id > self.cursor)

    def state_dict(self) -> dict[str, Any]:
        return {"current_index": self.cursor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor = state["current_index"]

    def _rows_for(self, items: list[BufferedData], images: NamedImages) -> list[dict[str, Any]]:
        if self.config.schema_type == "experience":
            raise InputError(
                f"{type(self).__name__} cannot store rollouts. Use SQLRolloutStorage or get_buffer_writer."
            )
        self._check_schema(items)
        data = [item.data for item in items]
        if self.config.schema_type == "dpo":  # Hand-made pairs may all have one group id.
            if any(len(group) % 2 for group in data):
                raise InputError("A DPO table takes pairs of experiences, chosen then rejected, in one group.")
            data = [group[start : start + 2] for group in data for start in range(0, len(group), 2)]
        return [self._database.model.columns_for(item, images) for item in data]

    def _items_of(self, rows: Sequence[Any], find_image: FindImage) -> list[BufferedData]:
        return [BufferedData(from_bytes(row.experience_bytes, find_image)) for row in rows]


class SQLTaskStorage(SQLStorage):
    """Problems. Reading never waits, and makes one pass."""

    def __init__(self, config: StorageLike) -> None:
        super().__init__(config)
        self._formatter = TaskFormatter(self.config)
        self._batches = 0
        if self.config.total_epochs > 1:
            logger.warning("Problems in SQL are read once, so total_epochs=%d is ignored.", self.config.total_epochs)

    def take(self, demand: Demand) -> list[BufferedData]:
        if self.config.total_steps and self._batches >= self.config.total_steps:
            return []
        items = super().take(demand._replace(partial=self.config.is_eval))
        if items:
            self._batches += 1
        elif demand.partial and (left := self.count()):
            logger.info("The last %d rows of %s make no whole batch, and are left out.", left, self.name)
        return items

    def complete(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._batches = state["batches"]

    def _items_of(self, rows: Sequence[Any], find_image: FindImage) -> list[BufferedData]:
        tasks = [(f"{self.name}, id {row.id}", resolved(row.raw_task, find_image)) for row in rows]
        problems = self._formatter.format_rows(self.name, tasks)
        for problem, row in zip(problems, rows, strict=True):
            problem.index = row.id - 1
        return [BufferedData(problem) for problem in problems]


class SQLExperienceStorage(SQLStorage):
    """Examples and pairs. For the schema `experience`, the constructor gives a `SQLRolloutStorage` instead."""

    def __new__(cls, config: StorageLike) -> Any:
        if storage_config(config).schema_type != "experience":
            return super().__new__(cls)
        if cls is not SQLExperienceStorage:
            raise TypeError(f"For rollouts, derive {cls.__name__} from SQLRolloutStorage.")
        return SQLRolloutStorage(config)


SQLExperienceStorage.register(SQLRolloutStorage)


def _storage_for(config: StorageConfig) -> SQLStorage:
    return SQLTaskStorage(config) if config.schema_type is None else SQLExperienceStorage(config)


class SQLReader(StoreReader):
    def __init__(self, config: StorageConfig) -> None:
        # A reader of problems never waits, so for it a missing table can only be a mistake.
        super().__init__(config, _storage_for(config).connect(create=config.schema_type is not None))


class SQLWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, _storage_for(config).connect())


@contextmanager
def retry_session(
    session_maker: Callable[[], Any], max_retry_times: int = 2, max_retry_interval: float = 1.0
) -> Iterator[Any]:
    """A session that commits if the block ends well. Only connecting is retried: a block cannot be run again."""
    with session_maker() as session:
        retrying(session.connection, max_retry_times, max_retry_interval)
        yield session
        session.commit()
