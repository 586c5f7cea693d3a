"""The stores in a database, which processes on several machines can share."""

from collections.abc import Sequence
from typing import Any

from ..log import logger
from .access import StoreReader, StoreWriter
from .config import StorageConfig, StorageLike, storage_config
from .formatters import TaskFormatter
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
        return SQLRolloutStorage(config) if storage_config(config).schema_type == "experience" else super().__new__(cls)


def sql_storage(config: StorageConfig) -> Any:
    return SQLTaskStorage(config) if config.schema_type is None else SQLExperienceStorage(config)


class SQLReader(StoreReader):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, sql_storage(config).connect())


class SQLWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, sql_storage(config).connect())
