"""Connections to SQLite and PostgreSQL, their tables, and retries."""

import os
import re
import time
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.orm import DeclarativeBase

from ding_llm._core.dry_run import is_dry_run, stop_if_dry_run
from ding_llm.errors import InputError, first_line, install_command, suggest

from .sql_models import ID, MODELS

_T = TypeVar("_T")
_TIMEOUT_S = 60


def init_engine(db_url: str, table_name: str, schema_type: str | None, create: bool = True) -> tuple[sa.Engine, Any]:
    """The engine and the mapped class of a table, which is created if it is absent and `create` allows."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,39}", table_name):
        raise InputError(f"{table_name!r} cannot name a table. Use up to 40 letters, digits, `_` and `-`.")
    if not (create or is_dry_run()) and (file := _sqlite_file(db_url)) and not file.is_file():
        raise InputError(f"The database {file} does not exist. Check the path.")
    engine = _create_engine(db_url)
    model = _mapped_class(table_name, schema_type)

    def prepare() -> set[str]:
        """Create what is absent. Returns the columns that an existing table lacks."""
        with engine.begin() as connection:
            advisory_lock(connection, "ding_llm")  # Of two processes that create a table at once, one would fail.
            if sa.inspect(connection).has_table(table_name):
                found = {column["name"] for column in sa.inspect(connection).get_columns(table_name)}
                if missing := set(model.__table__.columns.keys()) - found:
                    return missing
            elif not create:
                names = sa.inspect(connection).get_table_names()
                tables = [name for name in names if not name.endswith(("_clients", "_leases", "_images"))]
                raise InputError(f"{db_url} has no table {table_name!r}. {suggest(table_name, tables)}")
            # A mere reader leaves an earlier release's database, which has no table of images, as it is.
            needed = [
                table for name, table in model.metadata.tables.items() if create or name != f"{table_name}_images"
            ]
            model.metadata.create_all(connection, needed)
            return set()

    try:
        missing = retrying(prepare, times=3, interval=0.2)
    except DBAPIError as error:
        raise InputError(f"Cannot open {db_url}: {first_line(error.orig or error)}. Check the URL.") from None
    if missing:
        raise InputError(
            f"The table {table_name} is not one of ding_llm's for {schema_type or 'tasks'}: it lacks "
            f"{sorted(missing)}. Choose another name."
        )
    return engine, model


def _sqlite_file(db_url: str) -> Path | None:
    return Path(db_url.removeprefix("sqlite:///")).expanduser().absolute() if db_url.startswith("sqlite:///") else None


def _create_engine(db_url: str) -> sa.Engine:
    if file := _sqlite_file(db_url):
        if file.name == ":memory:":
            raise InputError("SQLite in memory cannot be shared or kept. Name a file, or use storage_type=queue.")
        stop_if_dry_run()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder of {db_url}: {error.strerror}. Choose another path.") from None
        engine = sa.create_engine(sa.URL.create("sqlite", database=str(file)), connect_args={"timeout": _TIMEOUT_S})
        sa.event.listen(engine, "connect", _set_up_sqlite)
        # A transaction that reads and then writes would fail at once, rather than wait, if another wrote meanwhile.
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        return engine
    if not db_url.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        raise InputError(f"{db_url!r} is no URL that is supported. Write sqlite:///FILE or postgresql://HOST/NAME.")
    limits = {"connect_timeout": 10, "tcp_user_timeout": _TIMEOUT_S * 1000, "keepalives_idle": _TIMEOUT_S}
    try:
        engine = sa.create_engine(
            sa.make_url(db_url).set(drivername="postgresql+psycopg"), connect_args=limits, pool_pre_ping=True
        )
    except ImportError as error:
        raise InputError(f"PostgreSQL needs its driver. Run: {install_command('postgres')}") from error
    except (ValueError, sa.exc.ArgumentError):
        raise InputError(f"Cannot read the URL {db_url}. Write postgresql://USER@HOST:PORT/NAME.") from None
    stop_if_dry_run()
    sa.event.listen(engine, "connect", _set_up_postgres)
    return engine


def _set_up_sqlite(connection: Any, record: Any) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute("PRAGMA wal_autocheckpoint=8000")  # Pages. The default of 1,000 is less than a few batches.


def _set_up_postgres(connection: Any, record: Any) -> None:
    connection.execute(f"SET lock_timeout = '{_TIMEOUT_S}s'")
    # A queue's statistics are always out of date. Every query here has its index, and must use it.
    connection.execute("SET enable_seqscan = off")
    connection.execute("SET jit = off")
    connection.commit()


def advisory_lock(connection: sa.Connection, name: str) -> None:
    """Until the transaction ends, keep out the others that ask for this name. In SQLite every transaction does."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))


@cache
def _mapped_class(name: str, schema_type: str | None) -> Any:
    """The table's class, whose metadata also has the tables of its clients, its images and any leases."""

    class Base(DeclarativeBase):
        pass

    model: Any = type(name, (MODELS[schema_type], Base), {"__tablename__": name})
    sa.Table(
        f"{name}_clients",
        Base.metadata,
        sa.Column("token", sa.String(48), primary_key=True),
        sa.Column("holds", sa.Integer),  # As a writer; null for one that only reads.
        sa.Column("expires", sa.Double, nullable=False),
    )
    sa.Table(
        f"{name}_images",
        Base.metadata,
        sa.Column("name", sa.String(80), primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    if schema_type == "experience":
        columns = model.__table__.c
        heads = columns.group_size.is_not(None)
        order = columns.consumed, columns.id.desc(), columns.model_version
        sa.Index(f"ix_{name}_next", *order, sqlite_where=heads, postgresql_where=heads)
        sa.Table(
            f"{name}_leases",
            Base.metadata,
            sa.Column("id", ID, primary_key=True),
            sa.Column("client", sa.String(48), nullable=False, index=True),
            sa.Column("batch", sa.BigInteger, nullable=False),
            sa.Column("group_keys", sa.JSON, nullable=False),
        )
    return model


def retrying(action: Callable[[], _T], times: int, interval: float) -> _T:
    """Call again after an error of the connection or of a lock. Any other error, and the last, is raised as it is."""
    for _ in range(times - 1):
        try:
            return action()
        except OperationalError:
            time.sleep(interval)
    return action()


def process_token() -> str:
    """A random name for this process. A forked child gets another."""
    return _token_of(os.getpid())


@cache
def _token_of(pid: int) -> str:
    return os.urandom(6).hex()
