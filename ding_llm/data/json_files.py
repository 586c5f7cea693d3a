"""Reads JSON Lines and JSON files. The content decides which of the two it is, not the name."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import InputError, first_line
from ..text_file import open_text
from .limits import MAX_DEPTH, MAX_ROW_CHARS, check_row, lines, too_deep, too_large

_SPACE = re.compile(r"\s*")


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


def read_json(file_path: str | Path, name: str) -> Iterator[tuple[str, Any]]:
    """Each row's place in words, and its value."""
    with open_text(file_path, "data file") as file:
        opening = file.read(4096).lstrip()
        file.seek(0)
        # An array, an indented object, or in a .json file any object that may hold all the rows.
        whole = opening.startswith("[") or re.match(r"\{[ \t]*\n", opening)
        if whole or (".json" in Path(name.lower()).suffixes and opening.startswith("{")):
            yield from _document(file.read(), name)
        else:
            yield from json_lines(file, name)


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


def _document(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """The items of an array, or values one after another."""
    at = counted = _skip(text, 0)
    line, in_array = 1 + text.count("\n", 0, at), text.startswith("[", at)
    at = _skip(text, at + in_array)
    first = True
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        where = f"{name}, line {line}"
        try:
            row, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _invalid(error, f"{name}, line {getattr(error, 'lineno', line)}", "Correct it.") from None
        size, at = end - at, _skip(text, end)
        if first and not in_array and at == len(text) and (inner := _rows_inside(row, name)) is not None:
            for number, each in enumerate(inner, 1):
                check_row(each, f"{name}, row {number}")
                yield f"{name}, row {number}", each
            return
        if size > MAX_ROW_CHARS:
            raise too_large(where)
        check_row(row, where)
        yield where, row
        first = False
        if in_array and not text.startswith("]", at):
            if not text.startswith(",", at):
                raise InputError(f"{where}: no `,` or `]` follows this row. Add it; the file may have been cut off.")
            at = _skip(text, at + 1)
    if in_array and (at == len(text) or _skip(text, at + 1) < len(text)):
        cause = "the array has no end" if at == len(text) else "text follows the array"
        raise InputError(f"{name}, line {1 + text.count(chr(10), 0, at)}: {cause}. Give one array of objects.")


def _rows_inside(document: Any, name: str) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of a table that is stored by column. None: it is one row itself."""
    if not isinstance(document, dict):
        return None
    tables = [
        key
        for key, value in document.items()
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and not {"role", "function"} & value[0].keys()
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


def _skip(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _invalid(error: Exception, where: str, fix: str) -> InputError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if isinstance(error, json.JSONDecodeError)
        else first_line(error)
    )
    return InputError(f"{where}: not valid JSON ({cause}). {fix}")
