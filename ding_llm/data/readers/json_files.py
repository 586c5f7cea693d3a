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
    """A JSON object as a dict. A key that is given twice is an error."""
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
    is_array = opening.startswith("[")
    is_indented = re.match(r"\{[ \t]*\n", opening)
    may_hold_all_rows = opening.startswith("{") and ".json" in Path(name.lower()).suffixes
    if not (is_array or is_indented or may_hold_all_rows):
        yield from json_lines(file, name)
        return
    values = list(_values(file.read(), name))
    rows = _rows_inside(values[0], name) if len(values) == 1 else None
    for number, row in enumerate(values if rows is None else rows, 1):
        where = f"{name}, row {number}"
        check_row(row, where)
        yield where, row


def json_lines(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each line's place in words, and its value. Blank lines are skipped."""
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
    return _rows_of_columns(document) if document else None


def _rows_of_columns(table: dict[str, Any]) -> list[Any] | None:
    """The rows of `{column: [values]}`, or of pandas' `{column: {index: value}}`. None if it is neither."""
    columns = list(table.values())
    first = columns[0]
    same_keys = all(isinstance(column, dict) and column.keys() == first.keys() for column in columns)
    if same_keys and all(key.isdigit() for key in first):
        return [{name: column[index] for name, column in table.items()} for index in first]
    same_length = all(isinstance(column, list) and len(column) == len(first) for column in columns)
    if same_length and not any(column and isinstance(column[0], dict) for column in columns):
        return [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]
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
