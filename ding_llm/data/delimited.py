"""Reads CSV and TSV as people and spreadsheets save them. Every cell stays text."""

import ast
import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..log import logger
from ..text_file import open_text
from .columns import normal
from .limits import MAX_ROW_CHARS, check_row, lines, too_large

_DELIMITERS = ",;\t|"
_LINES_TO_SNIFF = 200
_QUOTED_CELL = re.compile(r'(^|\t)"([^"\t]|"")*"(\t|$)')
_NAME = re.compile(r"[\w .-]{0,40}")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")


class _BadQuote(InputError):
    def __init__(self, where: str) -> None:
        super().__init__(f'{where}: a quote is not closed, or text follows it. Put the cell in "", and double its own.')
        self.where = where


class _Layout(NamedTuple):
    rank: tuple[Any, ...]
    delimiter: str
    header_line: int
    header: list[str]
    rival_line: int | None


def read_delimited(file_path: str | Path, name: str, known: Collection[str]) -> list[tuple[str, dict[str, Any]]]:
    """Each row's place in words, and its cells. `known` are column names that give the header away."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(file_path, "data file") as file:
        sample = list(itertools.islice(lines(file, name), _LINES_TO_SNIFF))
        if not (layout := _find_layout(sample, name, known)):
            return []
        file.seek(0)
        try:
            return list(_rows(lines(file, name), name, layout, csv.QUOTE_MINIMAL))
        except _BadQuote as error:
            # In a TSV file, quotes are often just text. They are not if any cell is properly quoted.
            file.seek(0)
            if layout.delimiter != "\t" or any(map(_QUOTED_CELL.search, lines(file, name))):
                raise
            logger.warning("%s: a quote opens no cell, so all quotes in the file are read as text.", error.where)
        file.seek(0)
        return list(_rows(lines(file, name), name, layout, csv.QUOTE_NONE))


def _find_layout(sample: list[str], name: str, known: Collection[str]) -> _Layout | None:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE) if sample else None
    delimiters = declared[1] if declared else "\t" + _DELIMITERS if ".tsv" in name.lower() else _DELIMITERS
    layouts = [each for delimiter in delimiters if (each := _layout_for(delimiter, sample, known, bool(declared)))]
    best = max(layouts, key=lambda each: each.rank, default=None)
    if best and best.rival_line:
        raise InputError(
            f"{name}: line {best.header_line} and line {best.rival_line} could each be the header. "
            "Remove what stands above the true one, or move that row further down."
        )
    if best and (
        above := sum(bool(line.strip(_DELIMITERS + ' "\n')) for line in sample[bool(declared) : best.header_line - 1])
    ):
        logger.info(
            "%s: the header is on line %d; the %d lines of text above it are no data.", name, best.header_line, above
        )
    return best


def _layout_for(delimiter: str, sample: list[str], known: Collection[str], skip: int) -> _Layout | None:
    reader, records, line = csv.reader(sample[skip:], delimiter=delimiter, skipinitialspace=True), [], skip + 1
    with suppress(csv.Error):
        for cells in reader:
            if used := _trimmed(cells):
                records.append((line, used))
            line = skip + reader.line_num + 1
    if not records:
        return None
    width, count = max(Counter(len(cells) for _, cells in records).items(), key=lambda pair: pair[::-1])
    hits = [sum(normal(cell) in known for cell in cells) for _, cells in records[:20]]
    wide = [at for at, (_, cells) in enumerate(records[:20]) if len(cells) >= width]
    named = [at for at, each in enumerate(hits) if each]
    full = [at for at in wide if all(map(str.strip, records[at][1][1:]))]
    chosen = ([at for at in named if at in wide] or named or full or [0])[0]
    # A title may mention a column, as in "Question,set 1", and so may a row.
    rivals = [
        at for at in wide if at > chosen and hits[at] > hits[chosen] and all(map(_NAME.fullmatch, records[at][1]))
    ]
    line, header = records[chosen]
    rank = hits[chosen], len(header) > 1, count, len(header)
    return _Layout(rank, delimiter, line, header, records[rivals[0]][0] if rivals else None)


def _rows(text: Iterable[str], name: str, layout: _Layout, quoting: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    columns = [normal(cell) or f"column_{at + 1}" for at, cell in enumerate(layout.header)]
    for column, count in Counter(columns).items():
        if count > 1:
            raise InputError(f"{name}, line {layout.header_line}: the header has {column!r} {count} times. Rename one.")
    rest = itertools.islice(text, layout.header_line - 1, None)
    header = next(rest)
    # Someone who types "a, b" in the header does so in the rows too.
    spaced = (
        len(columns) > 1 and header.count(layout.delimiter + " ") >= len(columns) - 1 and not header.startswith(" ")
    )
    reader = csv.reader(
        itertools.chain([header], rest),
        delimiter=layout.delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=spaced,
    )
    while True:
        where = f"{name}, line {layout.header_line + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise _BadQuote(where) from None
        if cells is None:
            return
        used = _trimmed(cells)
        # Files that were joined end to end repeat their header.
        if not used or (
            len(used[0]) <= len(layout.header[0]) + 8 and list(map(normal, used)) == list(map(normal, layout.header))
        ):
            continue
        if len(used) > len(columns) or len(cells) < len(columns):
            fix = (
                f'Put a cell that holds {layout.delimiter!r} in "".'
                if len(used) > len(columns)
                else "Complete or remove the line."
            )
            raise InputError(
                f"{where}: {len(used)} cells, but the header has {len(columns)} ({', '.join(columns):.80}). {fix}"
            )
        if sum(map(len, cells)) > MAX_ROW_CHARS:
            raise too_large(where)
        yield where, {column: _value(cell, where) for column, cell in zip(columns, cells, strict=False)}


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells with which spreadsheets pad a line."""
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
