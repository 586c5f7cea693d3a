"""Reads a SQL table of problems, examples or pairs as a dataset."""

from typing import Any, Literal

import sqlalchemy as sa

from ding_llm._core.image_refs import resolved
from ding_llm.data.records import from_bytes
from ding_llm.errors import InputError
from ding_llm.scrub import hide_forms

from .sql_engine import init_engine, retrying
from .sql_images import in_table


def table_items(url: str, table: str | None, schema_type: Literal["sft", "dpo"] | None) -> tuple[str, list[Any]]:
    """A name for messages, and all that an existing table holds: its rows of problems, or its examples or pairs."""
    table = table or schema_type or "tasks"
    name = hide_forms(f"{table} in {url}")
    engine, model = init_engine(url, table, schema_type, create=False)

    def read() -> list[Any]:
        with engine.begin() as connection:
            rows = connection.execute(sa.select(model.__table__).order_by(model.__table__.c.id)).all()
            find_image = in_table(connection, model.__table__)
            if schema_type:
                return [from_bytes(row.experience_bytes, find_image) for row in rows]
            return [(f"{name}, id {row.id}", resolved(row.raw_task, find_image)) for row in rows]

    try:
        items = retrying(read, times=3, interval=1.0)
    finally:
        engine.dispose()
    if not items:
        raise InputError(f"{name} has no rows. Fill it with load_from_dataset.")
    return name, items
