"""Reads a JSON Lines file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..text_file import read_text

_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zip"}


def read_jsonl(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """Each line's place in words, and its value. Blank lines are skipped."""
    if Path(path).suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path} is not a JSONL file. Convert it to one JSON object per line.")
    # Not splitlines(): JSON strings may hold U+2028 and its kin as they are.
    for number, line in enumerate(read_text(Path(path), "data file").split("\n"), 1):
        where = f"{path}, line {number}"
        # Files that were joined end to end keep their byte order marks.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield where, json.loads(line, object_pairs_hook=_unique_keys)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                cause = first_line(ValueError(cause)).replace(" at at ", " at ")
                raise InputError(f"{where}: not valid JSON ({cause}). Each line must be one whole object.") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"key {next(key for key in row if keys.count(key) > 1)!r} is given twice")
    return row
