"""The stores in a database, which processes on several machines can share."""

from collections.abc import Sequence
from typing import Any, Literal

from ding_llm._core.log import logger
from ding_llm.buffer.access import StoreReader, StoreWriter
from ding_llm.buffer.config import StorageConfig, StorageLike, storage_config
from ding_llm.buffer.formatters import TaskFormatter
from ding_llm.errors import InputError

from .sql_client import SQLStorage
from .sql_rollouts import SQLRolloutStorage
from .store import BufferedData, Demand


class SQLTaskStorage(SQLStorage):
    """Problems. Reading never waits, and makes one pass."""

    def __init__(self, config: StorageLike) -> None:
        super().__init__(config)
        self._formatter, self._batches = TaskFormatter(self.config), 0
        if self.config.total_epochs > 1:
            logger.warning("Problems in SQL are read once, so total_epochs=%d is ignored.", self.config.total_epochs)

    def take(self, demand: Demand) -> list[BufferedData]:
        if self.config.total_steps and self._batches >= self.config.total_steps:
            return []
        items = super().take(demand._replace(partial=self.config.is_eval))
        self._batches += bool(items)
        if demand.partial and not items and (left := self.count()):
            logger.info("The last %d rows of %s make no whole batch, and are left out.", left, self.name)
        return items

    def complete(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._batches = state["batches"]

    def _items_of(self, rows: Sequence[Any]) -> list[BufferedData]:
        problems = self._formatter.format_rows(self.name, [(f"{self.name}, id {row.id}", row.raw_task) for row in rows])
        for problem, row in zip(problems, rows, strict=True):
            problem.index = row.id - 1
        return [BufferedData(each) for each in problems]


class SQLExperienceStorage(SQLStorage):
    """Examples and pairs, which each reader goes through by its own cursor; for rollouts, a `SQLRolloutStorage`."""

    def __new__(cls, config: StorageLike) -> Any:
        if storage_config(config).schema_type != "experience":
            return super().__new__(cls)
        if cls is not SQLExperienceStorage:
            raise TypeError(f"For rollouts, derive {cls.__name__} from SQLRolloutStorage.")
        return SQLRolloutStorage(config)


SQLExperienceStorage.register(SQLRolloutStorage)


def table_items(url: str, table: str | None, schema_type: Literal["sft", "dpo"] | None) -> tuple[str, list[Any]]:
    """A name for messages, and all rows of problems, or all examples or pairs, that an existing table holds."""
    config = StorageConfig(name=table or schema_type or "tasks", storage_type="sql", path=url, schema_type=schema_type)
    storage = _Rows(config).connect(create=False)
    try:
        if not (items := storage.take(Demand(2**62, partial=True))):
            raise InputError(f"{storage.name} has no rows. Fill it with load_from_dataset.")
    finally:
        storage.disconnect()
    return storage.name, [item.data for item in items]


class _Rows(SQLStorage):
    def _items_of(self, rows: Sequence[Any]) -> list[BufferedData]:
        if self.config.schema_type:
            return super()._items_of(rows)
        return [BufferedData((f"{self.name}, id {row.id}", row.raw_task)) for row in rows]


def sql_storage(config: StorageConfig) -> Any:
    return SQLTaskStorage(config) if config.schema_type is None else SQLExperienceStorage(config)


class SQLReader(StoreReader):
    def __init__(self, config: StorageConfig) -> None:
        # A reader of problems never waits, so for it a missing table can only be a mistake.
        super().__init__(config, sql_storage(config).connect(create=config.schema_type is not None))


class SQLWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, sql_storage(config).connect())
