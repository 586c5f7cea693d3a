"""Tells a table's rows of totals from problems that only have a word such as "sum" for a prompt."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import isclose
from typing import TypeAlias

from ding_llm._core.log import logger
from ding_llm.errors import InputError

Line: TypeAlias = tuple[str, list[str]]
"""A row's place in words, and its cells."""

_TOTAL = (
    r"(grand |sub-?)?totals?|totale|totaal|totalt|(gesamt|zwischen)summe|gesamt(ergebnis)?|razem|celkem|toplam|"
    r"итого|всего|合计|总计|合計|總計|합계"
)
_PLAIN_TOTAL = re.compile(rf"\W*({_TOTAL})\W*", re.IGNORECASE)
# The word, at most two more, and a count: "Sum of answers", "TOTAL (3)".
_LABEL = re.compile(
    rf"\W*({_TOTAL}|sum|summ?a|summe|soma|Σ|average|avg|mean|overall|count)( [^\W\d]+){{0,2}}"
    r"[\s*.:]*([:(]\s*(n ?= ?)?\d+( \w+)?\)?:?)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"(?:[A-Z]{0,2}[$€£¥] ?)?(-?\d[\d.,' \u00a0]{0,30})[^\d]{0,8}")
_NO_FIGURE = re.compile(r"\W*|n/?a|[=#].*", re.IGNORECASE)


@dataclass
class _Sum:
    total: float = 0.0
    count: int = 0


class _Table:
    """The sums of the rows so far. `prompt` and `answers` are the positions of those columns."""

    def __init__(self, prompt: int | None, answers: Sequence[int]) -> None:
        self._prompt = prompt
        self._answers = answers
        self._whole: dict[int, _Sum] = defaultdict(_Sum)
        self._section: dict[int, _Sum] = defaultdict(_Sum)  # Since the last subtotal.

    def label(self, cells: list[str]) -> str | None:
        """The row's word such as "Total", if all of its other cells are figures or empty."""
        labelled = (column for column, cell in enumerate(cells) if len(cell) < 60 and _LABEL.fullmatch(cell.strip()))
        column = next(labelled, None)
        if column is None or len(cells) == 1:
            return None
        others = [cell.strip() for cell in cells[:column] + cells[column + 1 :]]
        if not all(_FIGURE.fullmatch(cell) or _NO_FIGURE.fullmatch(cell) for cell in others):
            return None
        beside_prompt = self._prompt is not None and self._prompt != column and cells[self._prompt].strip()
        # Where prompts are figures, the word is a category or an answer.
        is_category = self._prompt in self._whole and column not in self._whole
        if beside_prompt and (column in self._answers or is_category):
            return None
        return cells[column]

    def adds_up(self, cells: list[str]) -> bool:
        """Whether the answer, or else any figure, is a formula, or the sum or the mean of those above it."""
        answers = [column for column in self._answers if _number(cells[column]) is not None]
        columns = answers or range(len(cells))
        return any(self._is_total(column, cells[column]) for column in columns)

    def _is_total(self, column: int, cell: str) -> bool:
        if not (number := _number(cell)):
            return cell.startswith(("=", "#FORMULA"))
        decimals = re.search(r"[.,](\d+)\D*$", cell)
        rounding = 0.51 * 10 ** -len(decimals[1]) if decimals else 0.0
        sums = [sums[column] for sums in (self._whole, self._section) if column in sums]
        values = [value for above in sums for value in (above.total, above.total / above.count)]
        return any(isclose(number, value, abs_tol=rounding) for value in values)

    def keep(self, line: Line) -> Line:
        """Add the line's figures to the sums, and return it."""
        for column, cell in enumerate(line[1]):
            if (number := _number(cell)) is not None:
                for sums in (self._whole, self._section):
                    sums[column].total += number
                    sums[column].count += 1
        return line

    def skip(self, where: str) -> None:
        logger.info("%s holds the table's totals, and is no data.", where)
        self._section.clear()


def without_totals(lines: Iterable[Line], prompt: int | None, answers: Sequence[int]) -> Iterator[Line]:
    """The lines without those of totals.

    Labelled rows at the end must add up, and are skipped. Further up, only a plain "Total" that adds up is.
    """
    table = _Table(prompt, answers)
    waiting: list[tuple[str, Line]] = []  # Labelled rows, until it is known whether they end the table.
    for line in lines:
        if label := table.label(line[1]):
            waiting.append((label, line))
            continue
        for label, (where, cells) in waiting:
            if _PLAIN_TOTAL.fullmatch(label) and table.adds_up(cells):
                table.skip(where)
            else:
                yield table.keep((where, cells))
        waiting.clear()
        yield table.keep(line)
    for label, (where, cells) in waiting:
        if not table.adds_up(cells):
            raise InputError(
                f"{where}: {label.strip()!r} ends the table like a row of totals, but has no column's sum or mean. "
                "Remove the row, or move it further up if it is a problem."
            )
        table.skip(where)


def _number(cell: str) -> float | None:
    if not (figure := _FIGURE.fullmatch(cell.strip())):
        return None
    digits = re.sub(r"['\s]", "", figure[1])
    has_thousands = re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits)
    try:
        return float(digits.replace(",", "" if has_thousands else "."))
    except ValueError:
        return None
