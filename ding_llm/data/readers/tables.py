"""Finds the header and the rows of a table, whether a CSV file or a sheet holds it. Every cell stays text."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from ding_llm._core.log import logger
from ding_llm.data.columns import ANSWER_KEYS, REPLY_KEYS, normal
from ding_llm.errors import InputError

from .limits import MAX_ROW_CHARS, check_row, too_large
from .totals import Line, without_totals

Record: TypeAlias = tuple[int, list[str]]
"""The number of a line, and its cells."""

LINES_TO_SNIFF = 200
_HEADER_WITHIN = 20
NO_VALUE = "#FORMULA"
"""Stands for a formula whose value was never saved."""
_ERRORS = frozenset({NO_VALUE, "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"})
_NAME = re.compile(r"[\w .-]{0,40}")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]""")


class Rank(NamedTuple):
    """How much a line looks like a table's header. The fields count in this order."""

    known_names: int
    has_several_cells: bool
    lines_of_usual_width: int
    width: int


class Header(NamedTuple):
    rank: Rank
    line: int
    cells: list[str]
    rival_line: int | None
    """A later line that could be the header too."""
    lines_above: int


def find_header(sample: Iterable[Record], known: Collection[str]) -> Header | None:
    """The likeliest header among a table's first lines. `known` are column names that give it away."""
    records = [(line, used) for line, cells in sample if (used := trimmed(cells))]
    if not records:
        return None
    widths = Counter(len(cells) for _, cells in records)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    candidates = [cells for _, cells in records[:_HEADER_WITHIN]]
    hits = [sum(normal(cell) in known for cell in cells) for cells in candidates]
    wide = [index for index, cells in enumerate(candidates) if len(cells) >= usual_width]
    named = [index for index, count in enumerate(hits) if count]
    named_and_wide = [index for index in named if index in wide]
    full = [index for index in wide if all(map(str.strip, candidates[index][1:]))]
    chosen = (named_and_wide or named or full or [0])[0]
    # A title may mention a column, as in "Question,set 1", and so may a row.
    rivals = [
        records[index][0]
        for index in wide
        if index > chosen and hits[index] > hits[chosen] and all(map(_NAME.fullmatch, candidates[index]))
    ]
    line, cells = records[chosen]
    rank = Rank(hits[chosen], len(cells) > 1, widths[usual_width], len(cells))
    return Header(rank, line, cells, rivals[0] if rivals else None, lines_above=chosen)


def accept_header(header: Header, name: str) -> list[str]:
    """The names of the columns, unless the header is in doubt."""
    if header.rival_line:
        raise InputError(
            f"{name}: line {header.line} and line {header.rival_line} could each be the header. "
            "Remove what stands above the true one, or move that row further down."
        )
    columns = [normal(cell) or f"column_{index + 1}" for index, cell in enumerate(header.cells)]
    for column, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"{name}, line {header.line}: the header has {column!r} {count} times. Rename one.")
    if header.lines_above:
        logger.info(
            "%s: the header is on line %d; the %d rows of text above it are no data.",
            *(name, header.line, header.lines_above),
        )
    return columns


def table_rows(
    records: Iterable[Record], name: str, header: Header, known: Collection[str], too_wide: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place in words, and its cells. `too_wide` is the fix for a row with more cells than the header."""
    columns = accept_header(header, name)
    needed = [index for index, column in enumerate(columns) if column in known]
    answers = [index for index in needed if columns[index] in ANSWER_KEYS + REPLY_KEYS]
    prompt = next((index for index in needed if index not in answers), None)
    for where, cells in without_totals(_lines(records, name, header, columns, too_wide), prompt, answers):
        for index in needed:
            if cells[index] in _ERRORS:
                cause = "a formula with no saved value" if cells[index] == NO_VALUE else f"the error {cells[index]}"
                raise InputError(
                    f"{where}: {columns[index]!r} is {cause}. Give the cell a value, or use JSONL for text."
                )
        yield where, {column: _value(cell, where) for column, cell in zip(columns, cells, strict=True)}


def _lines(records: Iterable[Record], name: str, header: Header, columns: list[str], too_wide: str) -> Iterator[Line]:
    """The rows that hold something, each with one cell for each column."""
    names = list(map(normal, header.cells))
    for line, cells in records:
        where = f"{name}, line {line}"
        used = trimmed(cells)
        # Files that were joined end to end repeat their header.
        if not used or (len(used[0]) <= len(header.cells[0]) + 8 and list(map(normal, used)) == names):
            continue
        if used == ["```"] and header.lines_above:  # The table was copied with its code fence.
            continue
        if len(used) > len(columns) or len(cells) < len(columns):
            fix = too_wide if len(used) > len(columns) else "Complete or remove the line."
            raise InputError(
                f"{where}: {len(used)} cells, but the header has {len(columns)} ({', '.join(columns):.80}). {fix}"
            )
        if sum(map(len, cells)) > MAX_ROW_CHARS:
            raise too_large(where)
        yield where, cells[: len(columns)]


def trimmed(cells: list[str]) -> list[str]:
    """The cells, without the empty ones with which spreadsheets pad a line."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _value(cell: str, where: str) -> Any:
    """The text, unless it spells a list of messages: as JSON, or as pandas writes one."""
    if not _MESSAGES.match(cell):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        check_row(value, where)
        return value
    raise InputError(f"{where}: {cell!r:.40} begins like a list of messages, but is not valid JSON. Correct it.")
