"""The table `<name>_images`, which has each image that the rows of `<name>` refer to, once."""

from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ding_llm._core.image_refs import digest_of
from ding_llm.data.images import Image
from ding_llm.data.stored_images import FindImage, NamedImages
from ding_llm.errors import InputError


def _images_table(table: Any) -> Any:
    return table.metadata.tables[f"{table.name}_images"]


def insert_images(connection: sa.Connection, table: Any, images: NamedImages) -> None:
    if not images:
        return
    stored = _images_table(table)
    dialect = postgresql if connection.dialect.name == "postgresql" else sqlite
    for name in sorted(images):  # In one order, so that two writers cannot wait for each other.
        if not connection.scalar(sa.select(sa.exists().where(stored.c.name == name))):
            connection.execute(
                dialect.insert(stored).on_conflict_do_nothing(), {"name": name, "data": images[name].data}
            )


def in_table(connection: Any, table: Any) -> FindImage:
    """Finds images for as long as the connection or session is open."""
    stored = _images_table(table)

    @cache
    def find(name: str) -> Image:
        data = connection.scalar(sa.select(stored.c.data).where(stored.c.name == name))
        image = Image.of(bytes(data), f"{name} in the table {stored.name}") if data else None
        if image is None or image.digest != digest_of(name):
            raise InputError(f"The table {stored.name} has lost {name}. Restore it, or delete the rows that need it.")
        return image

    return find
