"""Reads a sheet of an Excel workbook, with each cell as text, as in a CSV file."""

import datetime
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from decimal import Decimal
from itertools import islice
from typing import IO, Any

from ding_llm.errors import InputError, first_line, one_of

from .tables import LINES_TO_SNIFF, NO_VALUE, Record, find_header, table_rows


def read_sheet(
    file: IO[bytes], name: str, sheet: str | None, known: Collection[str], limit: int | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """The rows of `sheet`, up to `limit`; by default, of the only one that has a column with a `known` name."""
    import openpyxl

    try:
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # Of styles that it could not save again.
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            if sheet:
                titles = [one_of(f"sheet of {name}:", sheet, values.sheetnames)]
            else:
                titles = [tab.title for tab in values.worksheets if tab.sheet_state == "visible"]
            samples = {title: islice(_records(values[title], formulas[title]), LINES_TO_SNIFF) for title in titles}
            headers = {title: header for title in titles if (header := find_header(samples[title], known))}
            likely = [title for title, header in headers.items() if header.rank.known_names] or list(headers)
            if len(likely) > 1:
                raise InputError(f"{name} has the sheets {likely}. Name one in data.subset, or in eval.subset.")
            if not likely:
                return []
            title = likely[0]
            header = headers[title]
            padding = [""] * len(header.cells)
            records = _records(values[title], formulas[title])
            below = ((line, cells + padding) for line, cells in records if line > header.line)
            name = f"{name}, sheet {title}" if len(values.sheetnames) > 1 else name
            return list(islice(table_rows(below, name, header, known, "Name the column, or clear it."), limit))
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own kinds.
        raise InputError(f"Cannot read {name} as a workbook: {first_line(error)}. Save it as .xlsx or CSV.") from None


def _records(values: Any, formulas: Any) -> Iterator[Record]:
    """The lines of a sheet, which is opened twice: for its saved values, and to see which are formulas."""
    values.reset_dimensions()  # Some programs state too small a size, which would cut the table.
    formulas.reset_dimensions()
    for line, rows in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        yield line, [_text(cell, source.data_type == "f") for cell, source in zip(*rows, strict=True)]


def _text(cell: Any, is_formula: bool) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return NO_VALUE if is_formula and cell.data_type == "n" else ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value)


def _number(value: float, number_format: str) -> str:
    """A number as text, to the 15 digits that Excel has, with the percent sign or leading zeros that it shows."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if "%" in re.sub(r'"[^"]*"|\\.', "", number_format):
        return f"{(number * 100).normalize():f}%"
    return f"{number:f}".zfill(len(number_format) if set(number_format) == {"0"} else 0)
