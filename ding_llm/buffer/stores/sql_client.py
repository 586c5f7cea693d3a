"""One client of a SQL table: its transactions, its cursor, and its signs of life."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self, TypeVar

import sqlalchemy as sa

from ding_llm._core.log import logger
from ding_llm.buffer.access import StoreReader, StoreWriter
from ding_llm.buffer.config import StorageLike, storage_config
from ding_llm.buffer.formatters import TaskFormatter, experience_formatter
from ding_llm.data import Problem
from ding_llm.data.experience import is_group
from ding_llm.data.readers.sources import Part, read_rows
from ding_llm.data.records import from_bytes
from ding_llm.errors import InputError

from .sql_engine import init_engine, process_token, retrying, take_turns
from .store import BufferedData, Demand, Store

_T = TypeVar("_T")
serial = itertools.count(1)


class SQLStorage(Store):
    """One client of a table. It reads by a cursor of its own, in the order of writing, and writes in transactions.

    A client that holds the store open, or holds groups, shows that it lives by a thread that renews its row.
    """

    def __init__(self, config: StorageLike) -> None:
        self.config = storage_config(config)
        if not self.config.path:
            raise InputError("A SQL store needs a path, such as sqlite:///buffer.db.")
        self._url, self._table_name = self.config.path, self.config.name or "experiences"
        super().__init__(f"{self._table_name} in {self._url}")
        self.cursor = self.config.index
        self._token = f"{process_token()}-{next(serial):x}"
        self._create = True
        self._holds: int | None = None
        self._stop_beating: Callable[[], Any] | None = None
        self._lock = threading.RLock()

    @classmethod
    def load_from_dataset(cls, dataset: Any, config: StorageLike) -> Self:
        """Insert all rows of a dataset: examples and pairs formatted, problems as they are."""
        storage = cls(config)
        name, rows = read_rows(dataset, Part(storage.config.split, storage.config.subset_name))
        if storage.config.schema_type is None:
            TaskFormatter(storage.config).format_rows(name, rows)  # Refuses bad rows before any is stored.
            data: Sequence[Any] = [row for _, row in rows]
        else:
            data = experience_formatter(storage.config).format_rows(name, rows)
        storage.acquire()
        try:
            storage.offer([BufferedData(each) for each in data])
        finally:
            storage.release()
        return storage

    def connect(self, create: bool = True) -> Self:
        """Connect now rather than at the first use. An absent table is created, or else is an error."""
        self._create = create
        self._transaction(lambda connection: None)
        return self

    def write(self, data: Sequence[Any]) -> None:
        StoreWriter(self.config, self).write(data)

    def read(self, batch_size: int | None = None, min_model_version: int = 0) -> list[Any]:
        return StoreReader(self.config, self).read(batch_size, min_model_version)

    def offer(self, items: list[BufferedData]) -> bool:
        rows = self._rows_for(items)

        def insert(connection: sa.Connection) -> None:
            if not self._holds and self._closed(connection):
                raise self._closed_error()
            # Otherwise a reader's cursor could pass a lower id that commits later.
            take_turns(connection, self._table_name)
            if rows:
                connection.execute(self._table.insert(), rows)

        self._transaction(insert, repeatable=False)
        return True

    def take(self, demand: Demand) -> list[BufferedData]:
        with self._lock:
            query = sa.select(self._table).where(self._table.c.id > self.cursor).order_by(self._table.c.id)
            rows = self._transaction(lambda connection: connection.execute(query.limit(demand.size)).all())
            if not rows or (len(rows) < demand.size and not demand.partial):
                return []
            items, self.cursor = self._items_of(rows), rows[-1].id
            return items

    def count(self, min_version: int = 0) -> int:
        return self._count(self._table.c.id > self.cursor)

    def acquire(self) -> int:
        return self._hold(1)

    def release(self) -> int:
        return self._hold(-1)

    def complete(self) -> bool:
        return self._transaction(self._closed)

    def check_end(self) -> None:
        query = sa.select(self._clients.c.holds).where(self._clients.c.holds.is_not(None))
        holds = self._transaction(lambda connection: list(connection.scalars(query)))
        if holds and all(holds) and self.config.schema_type:
            raise ConnectionError(
                f"All that {self.name} holds has been read, but its writers died before they finished."
            )
        if any(holds):
            logger.warning("%d writers of %s died before they finished.", sum(map(bool, holds)), self.name)

    def disconnect(self) -> None:
        if self._holds:
            self._hold(-self._holds)
        if self._stop_beating:
            self._stop_beating()
            self._stop_beating = None
        if "_database" in vars(self):
            self._database[0].dispose()

    def state_dict(self) -> dict[str, Any]:
        return {"current_index": self.cursor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cursor = state["current_index"]

    @cached_property
    def _database(self) -> tuple[sa.Engine, Any]:
        engine, model = init_engine(self._url, self._table_name, self.config.schema_type, self._create)
        weakref.finalize(self, engine.dispose)
        return engine, model

    @property
    def _table(self) -> Any:
        return self._database[1].__table__

    @property
    def _clients(self) -> Any:
        return self._database[1].metadata.tables[f"{self._table_name}_clients"]

    def _transaction(self, action: Callable[[sa.Connection], _T], repeatable: bool = True) -> _T:
        """Unless `repeatable`, there is no retry once the commit was sent, as it may have arrived."""
        committing = False

        def attempt() -> _T:
            nonlocal committing
            try:
                with self._database[0].begin() as connection:
                    result, committing = action(connection), True
            except sa.exc.OperationalError as error:
                if committing and not repeatable:
                    raise ConnectionError(f"{self.name} failed during a commit, which may have arrived.") from error
                raise
            return result

        return retrying(attempt, self.config.max_retry_times, self.config.max_retry_interval)

    def _count(self, *conditions: Any) -> int:
        query = sa.select(sa.func.count()).select_from(self._table).where(*conditions)
        return self._transaction(lambda connection: int(connection.scalar(query) or 0))

    def _check_schema(self, items: list[BufferedData]) -> None:
        schema, data = self.config.schema_type, [item.data for item in items]
        if not all(isinstance(each, Mapping | Problem) if schema is None else is_group(each) for each in data):
            raise InputError(f"The table {self._table_name} holds {schema or 'problems'}. Check its schema_type.")

    def _rows_for(self, items: list[BufferedData]) -> list[dict[str, Any]]:
        if self.config.schema_type == "experience":
            raise InputError(
                f"{type(self).__name__} cannot store rollouts. Use SQLRolloutStorage or get_buffer_writer."
            )
        self._check_schema(items)
        data = [item.data for item in items]
        if self.config.schema_type == "dpo":  # Hand-made pairs may all have one group id.
            if any(len(each) % 2 for each in data):
                raise InputError("A DPO table takes pairs of experiences, chosen then rejected, in one group.")
            data = [each[at : at + 2] for each in data for at in range(0, len(each), 2)]
        return [self._database[1].columns_for(each) for each in data]

    def _items_of(self, rows: Sequence[Any]) -> list[BufferedData]:
        return [BufferedData(from_bytes(row.experience_bytes)) for row in rows]

    def _hold(self, change: int) -> int:
        def update(connection: sa.Connection) -> int:
            take_turns(connection, f"{self._table_name} clients")
            if change > 0 and self._closed(connection):  # How earlier writers ended no longer counts.
                connection.execute(self._clients.update(), {"holds": None})
            self._show_life(connection)
            return self._writers(connection) or 0

        with self._lock:
            self._holds = max((self._holds or 0) + change, 0)
            return self._transaction(update)

    def _writers(self, connection: sa.Connection) -> int | None:
        """The holds of living writers; None if there never was a writer."""
        clients = self._clients.c
        living = sa.case((clients.expires > time.time(), clients.holds), else_=0)
        total = connection.scalar(sa.select(sa.func.sum(living)).where(clients.holds.is_not(None)))
        return None if total is None else int(total)

    def _closed(self, connection: sa.Connection) -> bool:
        return self._writers(connection) == 0

    def _show_life(self, connection: sa.Connection) -> None:
        clients, row = self._clients, {"holds": self._holds, "expires": time.time() + self.config.lease_seconds}
        if not connection.execute(clients.update().where(clients.c.token == self._token), row).rowcount:
            connection.execute(clients.insert(), row | {"token": self._token})
        if self._stop_beating is None:
            stop = threading.Event()
            self._stop_beating = weakref.finalize(self, stop.set)
            arguments = self._database[0], clients, self._token, self.config.lease_seconds, stop
            threading.Thread(target=_beat, args=arguments, name="ding-sql-lease", daemon=True).start()


def _beat(engine: sa.Engine, clients: Any, token: str, seconds: float, stop: threading.Event) -> None:
    while not stop.wait(seconds / 4):
        # If the database is away for good, the next read or write says so.
        with suppress(sa.exc.SQLAlchemyError), engine.begin() as connection:
            connection.execute(clients.update().where(clients.c.token == token), {"expires": time.time() + seconds})
