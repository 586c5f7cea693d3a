"""What every client of a SQL table needs: its connection, its transactions, and its heartbeat."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import sqlalchemy as sa

from ding_llm._core.log import logger
from ding_llm.config.schema import BufferConfig
from ding_llm.data import Problem
from ding_llm.data.experience import is_group
from ding_llm.errors import InputError

from .sql_engine import advisory_lock, init_engine, process_token, retrying
from .store import BufferedData, Store

_T = TypeVar("_T")
serial = itertools.count(1)
"""Numbers the clients, groups and batches of this process."""


class _Database(NamedTuple):
    engine: sa.Engine
    model: Any


class SQLClient(Store):
    """One client of a table, which processes on several machines can share. It connects at its first use.

    Each client that writes or holds groups has a row in `<table>_clients`. A thread renews that row's `expires`, so
    the others can tell when the client has died.
    """

    def __init__(self, settings: BufferConfig, schema_type: str | None) -> None:
        if not settings.path:
            raise InputError("A SQL store needs a path, such as sqlite:///buffer.db.")
        self._settings = settings
        self._schema_type = schema_type
        self._url = settings.path
        self._table_name = settings.name or "experiences"
        super().__init__(f"{self._table_name} in {self._url}")
        self._token = f"{process_token()}-{next(serial):x}"
        self._may_create = True
        self._opened: _Database | None = None
        self._holds: int | None = None
        """How often it has acquired the store and not released it; None if it never has."""
        self._stop_heartbeat: Callable[[], Any] | None = None
        self._lock = threading.RLock()

    def connect(self, create: bool = True) -> Self:
        """Connect now rather than at the first use. An absent table is created, or else is an error."""
        self._may_create = create
        self._transaction(lambda connection: None)
        return self

    def acquire(self) -> int:
        return self._change_holds(1)

    def release(self) -> int:
        return self._change_holds(-1)

    def complete(self) -> bool:
        return self._transaction(self._is_closed)

    def check_end(self) -> None:
        query = sa.select(self._clients.c.holds).where(self._clients.c.holds.is_not(None))
        holds = self._transaction(lambda connection: list(connection.scalars(query)))
        # At the end of the data, a writer that still holds the store is dead.
        if holds and all(holds) and self._schema_type:
            raise ConnectionError(
                f"All that {self.name} holds has been read, but its writers died before they finished."
            )
        if any(holds):
            logger.warning("%d writers of %s died before they finished.", sum(map(bool, holds)), self.name)

    def disconnect(self) -> None:
        if self._holds:
            self._change_holds(-self._holds)
        if self._stop_heartbeat:
            self._stop_heartbeat()
            self._stop_heartbeat = None
        if self._opened:
            self._opened.engine.dispose()

    @property
    def _database(self) -> _Database:
        if self._opened is None:
            self._opened = _Database(*init_engine(self._url, self._table_name, self._schema_type, self._may_create))
            weakref.finalize(self, self._opened.engine.dispose)
        return self._opened

    @property
    def _table(self) -> Any:
        return self._database.model.__table__

    @property
    def _clients(self) -> Any:
        return self._database.model.metadata.tables[f"{self._table_name}_clients"]

    def _transaction(self, action: Callable[[sa.Connection], _T], idempotent: bool = True) -> _T:
        """Run and commit `action`, with retries. Unless `idempotent`, a failed commit is final: it may have arrived."""

        def attempt() -> _T:
            is_committing = False
            try:
                with self._database.engine.begin() as connection:
                    result = action(connection)
                    is_committing = True
            except sa.exc.OperationalError as error:
                if is_committing and not idempotent:
                    raise ConnectionError(f"{self.name} failed during a commit, which may have arrived.") from error
                raise
            return result

        return retrying(attempt, self._settings.max_retry_times, self._settings.max_retry_interval)

    def _count_rows(self, *conditions: Any) -> int:
        query = sa.select(sa.func.count()).select_from(self._table).where(*conditions)
        return self._transaction(lambda connection: int(connection.scalar(query) or 0))

    def _check_schema(self, items: list[BufferedData]) -> None:
        if self._schema_type is None:
            fits = all(isinstance(item.data, Mapping | Problem) for item in items)
        else:
            fits = all(is_group(item.data) for item in items)
        if not fits:
            contents = self._schema_type or "problems"
            raise InputError(f"The table {self._table_name} holds {contents}. Check its schema_type.")

    def _require_open(self, connection: sa.Connection) -> None:
        if not self._holds and self._is_closed(connection):
            raise self._closed_error()

    def _change_holds(self, change: int) -> int:
        """Returns the holds of all living writers."""

        def update(connection: sa.Connection) -> int:
            advisory_lock(connection, f"{self._table_name} clients")
            if change > 0 and self._is_closed(connection):  # How earlier writers ended no longer counts.
                connection.execute(self._clients.update(), {"holds": None})
            self._register(connection)
            return self._living_holds(connection) or 0

        with self._lock:
            self._holds = max((self._holds or 0) + change, 0)
            return self._transaction(update)

    def _living_holds(self, connection: sa.Connection) -> int | None:
        """The holds of all living writers; None if there never was a writer."""
        clients = self._clients.c
        living = sa.case((clients.expires > time.time(), clients.holds), else_=0)
        total = connection.scalar(sa.select(sa.func.sum(living)).where(clients.holds.is_not(None)))
        return None if total is None else int(total)

    def _is_closed(self, connection: sa.Connection) -> bool:
        return self._living_holds(connection) == 0

    def _register(self, connection: sa.Connection) -> None:
        """Write this client's row, and start the thread that renews it."""
        clients = self._clients
        lease_seconds = self._settings.lease_seconds
        row = {"holds": self._holds, "expires": time.time() + lease_seconds}
        if not connection.execute(clients.update().where(clients.c.token == self._token), row).rowcount:
            connection.execute(clients.insert(), row | {"token": self._token})
        if self._stop_heartbeat is None:
            stop = threading.Event()
            self._stop_heartbeat = weakref.finalize(self, stop.set)
            arguments = self._database.engine, clients, self._token, lease_seconds, stop
            threading.Thread(target=_heartbeat, args=arguments, name="ding-sql-lease", daemon=True).start()


def _heartbeat(engine: sa.Engine, clients: Any, token: str, seconds: float, stop: threading.Event) -> None:
    """Renew a client's row. It has no reference to the client, so a client that is dropped counts as dead."""
    while not stop.wait(seconds / 4):
        # If the database is away for good, the next read or write says so.
        with suppress(sa.exc.SQLAlchemyError), engine.begin() as connection:
            connection.execute(clients.update().where(clients.c.token == token), {"expires": time.time() + seconds})
