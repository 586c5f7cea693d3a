"""The rows and columns of a user's dataset, whatever it is for."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError, suggest
from .jsonl import read_jsonl


def read_rows(source: str | os.PathLike[str] | Iterable[Any] | None) -> tuple[str, list[tuple[str, Any]]]:
    """The dataset's name, and each row with its place in words."""
    if source is None:
        raise InputError("There is no data to train on. Set data.path to a JSONL file.")
    if isinstance(source, str | os.PathLike):
        name, rows = os.fspath(source), list(read_jsonl(source))
    else:
        name, rows = "The dataset", [(f"dataset[{index}]", row) for index, row in enumerate(source)]
    if not rows:
        raise InputError(f"{name} has no rows. Give it at least one.")
    return name, rows


def columns_of(rows: Sequence[tuple[str, Any]]) -> list[str]:
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f'{where}: a row must be an object such as {{"prompt": ...}}, not {row!r:.40}.')
    return list(dict.fromkeys(key for _, row in rows for key in row))


def matching(columns: list[str], usual: Sequence[str]) -> list[str]:
    return [column for column in columns if str(column).strip().lower() in usual]


def find_column(name: str, columns: list[str], key: str, given: str | None, usual: Sequence[str]) -> str | None:
    """The column that the config's `key` names, or else the only one with a usual name."""
    if given is not None:
        if given not in columns:
            raise InputError(f"{name} has no column {given!r}, which {key} names. {suggest(given, columns)}")
        return given
    found = matching(columns, usual)
    return found[0] if len(found) == 1 else None


def checked_messages(messages: list[Any], where: str) -> list[dict[str, Any]]:
    for message in messages:
        if not _is_message(message):
            raise InputError(f"{where}: each message needs a `role` and text as `content`, unlike {message!r:.60}.")
    return messages


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
