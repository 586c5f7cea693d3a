"""A table of rollouts as a run's own buffer or log."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa

from ding_llm._core.log import logger
from ding_llm.buffer.config import StorageLike

from .sql_rollouts import SQLRolloutStorage
from .store import BufferedData


class RunStorage(SQLRolloutStorage):
    """Has no `acquire` of its user's, so it holds the table open from its first write to its disconnection.

    Its keys begin alike in every process of a run, so a resumed run knows its own groups among those of other writers.
    """

    def __init__(self, config: StorageLike) -> None:
        super().__init__(config)
        self._key_prefix = os.urandom(6).hex()

    def offer(self, items: list[BufferedData]) -> bool:
        if not self._holds:
            self.acquire()
        return super().offer(items)

    def mark(self) -> dict[str, Any]:
        query = None if self._is_unmade else sa.select(sa.func.max(self._table.c.id))
        last = None if query is None else self._transaction(lambda connection: connection.scalar(query))
        return {"key_prefix": self._key_prefix, "last_id": last or 0}

    def rewind(self, mark: dict[str, Any]) -> None:
        self._key_prefix = mark["key_prefix"]
        if not self._is_unmade:
            columns = self._table.c
            later = columns.id > mark["last_id"], columns.group_key.startswith(self._key_prefix, autoescape=True)
            delete = self._table.delete().where(*later)
            if count := self._transaction(lambda connection: connection.execute(delete).rowcount):
                logger.info("Deleted %d rows of %s, which this run wrote after its checkpoint.", count, self.name)

    def state_dict(self) -> dict[str, Any]:
        state = {"uses": np.empty((0, 2), np.int64), "counts": {}} if self._is_unmade else super().state_dict()
        return state | {"mark": self.mark()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "mark" in state:
            self.rewind(state["mark"])
        if len(state["uses"]) or not self._is_unmade:
            super().load_state_dict(state)

    @property
    def _is_unmade(self) -> bool:
        """A SQLite file is made by the first write, so that a run which fails to start leaves nothing behind."""
        url = sa.make_url(self._url)
        return url.get_backend_name() == "sqlite" and not Path(url.database or "").expanduser().exists()
