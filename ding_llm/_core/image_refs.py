"""How stored JSON refers to an image: `{"$image": "images/<digest>.png"}`, a file beside it or a row of a table."""

import re
from collections.abc import Callable
from typing import Any

KEY = "$image"
FOLDER = "images"
_PLAIN = frozenset({int, float, bool, str, type(None)})
_NAME = re.compile(rf"{FOLDER}/([0-9a-f]{{64}})(\.[a-z]{{3,4}})?")


def digest_of(name: str) -> str:
    return name.removeprefix(f"{FOLDER}/")[:64]


def resolved(value: Any, find: Callable[[str], Any]) -> Any:
    """Parsed JSON, with `find(name)` in place of each reference. No name leads out of the folder."""

    def convert(item: Any) -> Any:
        name = item.get(KEY) if isinstance(item, dict) else None
        return find(name) if isinstance(name, str) and _NAME.fullmatch(name) else item

    return replaced(value, convert)


def replaced(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Nested lists and dicts with `convert` applied from the top down. Only those that change are copied."""
    if value is None or isinstance(value, str | int | float):
        return value
    if (converted := convert(value)) is not value:
        return converted
    if isinstance(value, dict):
        entries = {key: replaced(item, convert) for key, item in value.items()}
        return value if all(entries[key] is item for key, item in value.items()) else entries
    if isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        items = [replaced(item, convert) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value
