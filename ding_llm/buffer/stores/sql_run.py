"""A table of rollouts as a run's own buffer or log."""

import os
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ding_llm._core.log import logger
from ding_llm.config.schema import BufferConfig

from .sql_rollouts import SQLRolloutStore
from .store import BufferedData


class SQLRunStore(SQLRolloutStore):
    """A table that holds itself open from its first write until `disconnect`, and can take its writes back.

    Its keys begin alike in every process of a run, so a resumed run knows its own groups among those of other writers.
    """

    def __init__(self, settings: BufferConfig) -> None:
        super().__init__(settings)
        self._key_prefix = os.urandom(6).hex()

    def offer(self, items: list[BufferedData]) -> bool:
        if not self._holds:
            self.acquire()
        return super().offer(items)

    def mark(self) -> dict[str, Any]:
        last_id = None
        if self._exists():
            query = sa.select(sa.func.max(self._table.c.id))
            last_id = self._transaction(lambda connection: connection.scalar(query))
        return {"key_prefix": self._key_prefix, "last_id": last_id or 0}

    def rewind(self, mark: dict[str, Any]) -> None:
        self._key_prefix = mark["key_prefix"]
        if not self._exists():
            return
        columns = self._table.c
        is_own = columns.group_key.startswith(self._key_prefix, autoescape=True)
        delete = self._table.delete().where(columns.id > mark["last_id"], is_own)
        if count := self._transaction(lambda connection: connection.execute(delete).rowcount):
            logger.info("Deleted %d rows of %s, which this run wrote after its checkpoint.", count, self.name)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"mark": self.mark()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "mark" in state:
            self.rewind(state["mark"])
        super().load_state_dict(state)

    def _exists(self) -> bool:
        """A SQLite file is only made by the first write, so that a run which fails to start leaves nothing behind."""
        url = sa.make_url(self._url)
        return url.get_backend_name() != "sqlite" or Path(url.database or "").expanduser().exists()
