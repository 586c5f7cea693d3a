"""Reads JSON Lines and JSON files. The content decides which of the two it is, not the name."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ding_llm.errors import InputError, first_line

from .limits import MAX_DEPTH, check_row, lines, too_deep

_NOT_SPACE = re.compile(r"\S")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = {sys.intern(key): value for key, value in pairs}  # A million rows then share one copy of each key.
    if len(row) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"key {key!r} is given twice")
            seen.add(key)
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def read_json(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each row's place in words, and its value."""
    opening = file.read(4096).lstrip()
    file.seek(0)
    # An array, an indented object, or in a .json file any object that may hold all the rows.
    whole = opening.startswith("[") or re.match(r"\{[ \t]*\n", opening)
    if not whole and not (".json" in Path(name.lower()).suffixes and opening.startswith("{")):
        yield from json_lines(file, name)
        return
    values = list(_values(file.read(), name))
    rows = _rows_inside(values[0], name) if len(values) == 1 else None
    for number, row in enumerate(values if rows is None else rows, 1):
        check_row(row, where := f"{name}, row {number}")
        yield where, row


def json_lines(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines(file, name), 1):
        if line := line.strip():
            where = f"{name}, line {number}"
            try:
                row = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(error, where, "Each line must be one whole object.") from None
            if line.count("[") + line.count("{") > MAX_DEPTH:
                check_row(row, where)
            yield where, row


def _values(text: str, name: str) -> Iterator[Any]:
    """The file's one value, or several after another, as `jq` writes them."""
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            where = f"{name}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else name
            raise _invalid(error, where, "Correct it.") from None
        yield value


def _rows_inside(document: Any, name: str) -> list[Any] | None:
    """The rows of an array, of `{"data": [...]}` or of a table by column. None: it is one row itself."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and not {"role", "from", "function"} & value[0].keys()
    ]
    if len(tables) > 1:
        raise InputError(f"{name} holds several lists of rows: {tables}. Save the one that you want as its own file.")
    if tables:
        return list(document[tables[0]])
    columns = list(document.values())
    if columns and all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns):
        if all(key.isdigit() for key in columns[0]):  # pandas writes its index as the keys.
            return [{key: values[index] for key, values in document.items()} for index in columns[0]]
    elif columns and all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):  # noqa: SIM102
        if not any(isinstance(item, dict) for each in columns for item in each[:1]):
            return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]
    return None


def _invalid(error: Exception, where: str, fix: str) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else first_line(error)
    )
    return InputError(f"{where}: not valid JSON ({cause}). {fix}")
