"""Limits on one row of data, far above real use, so that a wrong or damaged file is refused quickly."""

from collections.abc import Iterator, Mapping
from typing import IO, Any

from ding_llm.errors import InputError

MAX_ROW_CHARS = 10_000_000
MAX_DEPTH = 64


def too_large(where: str) -> InputError:
    return InputError(
        f"{where}: the row has over {MAX_ROW_CHARS:,} characters. Check the file's format, or shorten it."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested over {MAX_DEPTH} levels deep. Flatten it.")


def lines(file: IO[str], path: str) -> Iterator[str]:
    """The file's lines. One that is too long or holds NUL is refused before more of it is read."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARS + 1:
            raise too_large(f"{path}, line {number}")
        if "\0" in line:
            raise InputError(
                f"{path}, line {number}: NUL bytes, which text has none of. Remove them, or check data.encoding."
            )
        # Files that were joined end to end keep their byte order marks.
        yield line.removeprefix("\ufeff")


def check_row(row: Any, where: str) -> None:
    """Refuse a row that is too large or nested too deeply. Bytes are images as a rule, which have their own limit."""
    level = [row]
    size = 0
    for _ in range(MAX_DEPTH + 1):
        deeper: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple | Mapping):
                size += len(value)
                deeper += value.values() if isinstance(value, Mapping) else value
            if size > MAX_ROW_CHARS:
                raise too_large(where)
        if not deeper:
            return
        level = deeper
    raise too_deep(where)
