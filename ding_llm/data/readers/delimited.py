"""Reads CSV and TSV as people and spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import IO, Any

from ding_llm._core.log import logger
from ding_llm.errors import InputError

from .limits import MAX_ROW_CHARS, lines, too_large
from .tables import LINES_TO_SNIFF, Header, Record, find_header, table_rows

_DELIMITERS = ",;\t|"
_QUOTED_CELL = re.compile(r'(^|\t)"([^"\t]|"")*"(\t|$)')


class SemicolonRow(dict[str, Any]):
    """A row of a file with `;` between its cells, as spreadsheets save it where the comma is the decimal mark."""


class _BadQuote(InputError):
    def __init__(self, where: str) -> None:
        super().__init__(f'{where}: a quote is not closed, or text follows it. Put the cell in "", and double its own.')
        self.where = where


def read_delimited(
    file: IO[str], name: str, known: Collection[str], limit: int | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """The place in words and the cells of each row, up to `limit`. `known` are column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))  # The module has no limit per reader.
    sample = list(islice(lines(file, name), LINES_TO_SNIFF))
    layout = _find_layout(sample, name, known)
    if not layout:
        return []
    header, delimiter = layout

    def read(quoting: int) -> list[tuple[str, dict[str, Any]]]:
        file.seek(0)
        records = _records(lines(file, name), name, header, delimiter, quoting)
        rows = table_rows(records, name, header, known, f'Put a cell that holds {delimiter!r} in "".')
        return [(where, SemicolonRow(row) if delimiter == ";" else row) for where, row in islice(rows, limit)]

    try:
        return read(csv.QUOTE_MINIMAL)
    except _BadQuote as error:
        # In a TSV file, quotes are often just text. They are not if any cell is properly quoted.
        file.seek(0)
        if delimiter != "\t" or any(map(_QUOTED_CELL.search, lines(file, name))):
            raise
        logger.info("%s: a quote opens no cell, and no cell is quoted, so quotes are text.", error.where)
    return read(csv.QUOTE_NONE)


def _find_layout(sample: list[str], name: str, known: Collection[str]) -> tuple[Header, str] | None:
    """The header and the delimiter: the one that a `sep=` line declares, or that gives the likeliest header."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE) if sample else None
    if declared:
        delimiters = declared[1]
    elif ".tsv" in name.lower():
        delimiters = "\t" + _DELIMITERS  # The first wins a tie.
    else:
        delimiters = _DELIMITERS
    skip = 1 if declared else 0
    headers = {delimiter: find_header(_sniffed(sample, delimiter, skip), known) for delimiter in delimiters}
    layouts = [(header, delimiter) for delimiter, header in headers.items() if header]
    return max(layouts, key=lambda layout: layout[0].rank, default=None)


def _sniffed(sample: list[str], delimiter: str, skip: int) -> Iterator[Record]:
    """The records of the sample after `skip` lines, read leniently, as far as this delimiter makes sense."""
    reader = csv.reader(sample[skip:], delimiter=delimiter, skipinitialspace=True)
    line = skip + 1
    with suppress(csv.Error):
        for cells in reader:
            yield line, cells
            line = skip + reader.line_num + 1


def _records(text: Iterable[str], name: str, header: Header, delimiter: str, quoting: Any) -> Iterator[Record]:
    """The records from the header on, read strictly."""
    rest = islice(text, header.line - 1, None)
    first = next(rest)
    # Someone who types "a, b" in the header does so in the rows too.
    spaced = first.count(delimiter + " ") >= len(header.cells) - 1 > 0 and not first.startswith(" ")
    parsed, raw = tee(chain([first], rest))
    reader = csv.reader(parsed, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
    line = header.line
    try:
        for cells in reader:
            spanned = list(islice(raw, header.line + reader.line_num - line))
            if delimiter == "\t" and len(spanned) > 1 and _are_rows(spanned, len(cells)):
                raise InputError(
                    f"{name}, lines {line} to {line + len(spanned) - 1}: quotes join these into one row, but each "
                    'could be a row with a stray quote. Put such a cell in "" and double its own, or use CSV or JSONL.'
                )
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        where = f"{name}, line {line}"
        raise (too_large(where) if "field limit" in str(error) else _BadQuote(where)) from None


def _are_rows(spanned: list[str], width: int) -> bool:
    """Whether each line of a TSV file's row has all cells by itself. An indented line continues a cell."""
    return width > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in spanned if line.strip())
