"""Puts an `Image` wherever a row holds or names one, while it is still known where its paths start from."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from ding_llm._core.image_refs import KEY, replaced
from ding_llm.data.chat.messages import image_part
from ding_llm.data.columns import CONVERSATION_KEYS, normal
from ding_llm.data.image_values import image_field, is_blank, to_image
from ding_llm.data.images import Image, is_image, suffix_of
from ding_llm.errors import InputError

_normal = lru_cache(1024)(normal)


def with_images(row: Any, where: str, image_keys: Collection[str], folder: Path) -> Any:
    """The row, copied if it changes. Text is a path only in the columns `image_keys` and in a message's image part."""
    if not isinstance(row, dict | Mapping):
        return row
    changes = {}
    for column, cell in row.items():
        name = _normal(column)
        if name in image_keys:
            changes[column] = image_cell(cell, f"{where}: the image in {column!r}", folder)
            continue
        if isinstance(cell, str):
            if cell.startswith("data:image/") and re.match(r"data:image/\w+;base64,", cell):
                changes[column] = to_image(cell, f"{where}: the image in {column!r}")
            if name not in CONVERSATION_KEYS or '"image' not in cell:
                continue
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        if (converted := replaced(cell, lambda value: _evident_images(value, where, folder))) is not cell:
            changes[column] = converted
    if changes:
        row = copy(row) if isinstance(row, dict) else dict(row)  # Its class says how its numbers are written.
        row.update(changes)
    return row


def image_cell(cell: Any, where: str, folder: Path = Path()) -> Image | list[Image] | None:
    """A cell of a column of images."""
    if isinstance(cell, str) and re.fullmatch(r"""\[\s*(['"].*)?\]""", cell.strip(), re.DOTALL):
        cell = _listed_paths(cell.strip(), where)
    if isinstance(cell, list | tuple):
        return [to_image(item, where, folder) for item in cell if not _is_empty(item)]
    return None if _is_empty(cell) else to_image(cell, where, folder)


def as_image_folder(row: Any) -> Any:
    """A row of an image folder's metadata file, which calls the column `image` `file_name`."""
    if not isinstance(row, dict) or "image" in row or "images" in row:
        return row
    renamed = copy(row)
    for column in ("file_name", "file_names", "image_file_name", "images_file_names"):
        if column in row:
            renamed["images" if column.endswith("s") else "image"] = renamed.pop(column)
    return renamed


def _evident_images(value: Any, where: str, folder: Path) -> Any:
    """An `Image` for what can be nothing else, and a message with one in each of its image parts."""
    is_encoded = isinstance(value, bytes) and bool(suffix_of(value))
    if isinstance(value, dict):
        if "role" in value and isinstance(parts := value.get("content"), list):
            images = [image_part(part, where, folder) for part in parts]
            if any(images):
                return {**value, "content": [image or part for image, part in zip(images, parts, strict=True)]}
        is_encoded = (KEY in value or ("bytes" in value and value.keys() == {"bytes", "path"})) and not _is_empty(value)
    return to_image(value, f"{where}: an image", folder) if is_encoded or is_image(value) else value


def _listed_paths(text: str, where: str) -> Any:
    """A list in a table's cell: as JSON, or as pandas writes one."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(re.sub(r"'\s+'", "', '", text))  # An array is written without commas.
    raise InputError(f"{where}: {text!r:.40} begins like a list of paths, but is not valid JSON. Correct it.")


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        return image_field(value) is None
    return is_blank(value)
