"""The built-in reward for problems whose answer is a number."""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from numbers import Number as AnyNumber
from typing import Any

from ding_llm.data import Problem
from ding_llm.errors import InputError

from .notation import plain_notation
from .numbers import Number, changes_value, find_numbers
from .text import Box, answer_text, boxes, sole_value, stated_answer

_HEADING = re.compile(r"[.):][ \t]+\S")
_ALTERNATIVES = re.compile(r"[,;] |,[A-Za-z]|\b(?:or|and)\b")
_BETWEEN_CHOICES = re.compile(
    r"(?is) *(?:[,;]|,? *and) *|.{0,20}\b(?:or|maybe|perhaps|possibly|alternatively)\b.{0,20}"
)
_AROUND_BOX = 200
# What may surround the number in a box: words, and the punctuation of sentences and units.
_DECORATION = re.compile(r"(?:[^\W\d]|[\s.,:=*'\"()\[\]{}%°¢/~。-]|(?<=[A-Za-z])\d)*")
_BOUND = re.compile(
    r"\b(?:than|at (?:least|most)|or|(?:under|over)(?!-[a-z]{3})|above|below|up to|half|minus|negative)\b",
    re.IGNORECASE,
)
_LIST_OR_DECIMAL = re.compile(r"(?!0,)\d+,\d+")
_THOUSANDS_OR_DECIMAL = re.compile(r"(?!0)\d{1,3}[.,]\d{3}")


def numeric_reward(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[float]:
    """1 where a reply's final number equals the answer, else 0.

    The final number is the first after the last `####`, else the one in the last `\\boxed{}`, else the last of all.
    Reasoning is not read, and of a reply with `<answer>` tags, only the last ones are.
    """
    pairs = zip(map(answer_text, completions), answer, strict=True)
    return [float(final_number(text) == reference_number(reference)) for text, reference in pairs]


def final_number(text: str) -> Fraction | None:
    """The number that a reply gives as its answer; None if it gives none, or an unclear one."""
    text = stated_answer(text)
    if "####" in text:
        line = plain_notation(text.rpartition("####")[2]).strip().partition("\n")[0]
        numbers = find_numbers(line)
        # "#### Step 2" and "#### 2. Add them" are Markdown headings.
        if (
            numbers
            and not line[: numbers[0].match.start()].strip("*")
            and not _HEADING.match(line, numbers[0].match.end())
        ):
            return numbers[0].value
    if found := boxes(text):
        return _boxed_value(text, found)
    numbers = find_numbers(plain_notation(text).strip(), last=2)
    return numbers[-1].value if numbers else None


def reference_number(answer: Any) -> Fraction:
    """The number that a dataset gives as its answer. Anything that could be read in two ways is an error."""
    number = _reference(answer)
    if _may_be_list(number):
        raise ValueError(
            f"the answer {answer!r:.60} is not one number for certain: write a decimal point for its comma"
        )
    assert number.value is not None
    return number.value


def reference_of(problem: Problem) -> Any:
    """A problem's answer, with a decimal point for the comma if its file writes numbers that way."""
    if problem.decimal_comma and (number := _reference(problem.answer)).has_decimal_comma:
        return str(number.value)
    return problem.answer


def check_separators(problems: Sequence[Problem]) -> None:
    """Refuse an answer such as `1,250` if its file, or another answer, suggests that commas are decimal marks."""
    numbers = [(problem, _reference(problem.answer)) for problem in problems]
    commas_seen = any(number.has_decimal_comma for _, number in numbers)
    for problem, number in numbers:
        digits = number.match["digits"]
        in_doubt = commas_seen or (problem.decimal_comma and "," in digits)
        if in_doubt and isinstance(problem.answer, str) and _THOUSANDS_OR_DECIMAL.fullmatch(digits):
            whole, decimals = re.split("[.,]", digits)
            raise InputError(
                f"{problem.where}: the answer {digits} is unclear, as this data may have decimal commas. "
                f"Write {whole}{decimals} or {whole}.{decimals}0."
            )


def _reference(answer: Any) -> Number:
    value = sole_value(answer)
    text = stated_answer(answer_text(str(value))) if isinstance(value, str | AnyNumber) else ""
    if "####" in text:
        text = text.rpartition("####")[2]
    if found := boxes(text):
        text = "" if _boxed_value(text, found) is None else found[-1].content or ""
    number = _sole_number(text)
    # "5 million" may be the 5 of a question that asks for millions, and "5 K" may be kelvins or thousands.
    if number is None or number.value is None or number.match["scale"] or _is_in_k(number):
        raise ValueError(f"the answer {answer!r:.60} is not one number, and marks none with `####` or `\\boxed{{}}`")
    return number


def _is_in_k(number: Number) -> bool:
    return bool(re.match(r" *K\b", number.match.string[number.match.end() :]))


def _may_be_list(number: Number) -> bool:
    return number.has_decimal_comma and bool(_LIST_OR_DECIMAL.fullmatch(number.match["digits"]))


def _boxed_value(text: str, found: Sequence[Box]) -> Fraction | None:
    """The number in the last box, unless that is part of a formula, or is offered beside another."""
    value = _value_in(found[-1])
    if value is None or changes_value(*_around(text, found[-1])):
        return None
    for later, earlier in pairwise(reversed(found)):
        if not _BETWEEN_CHOICES.fullmatch(plain_notation(text[earlier.end : later.start])):
            break
        if _value_in(earlier) != value:
            return None
    return value


def _value_in(box: Box) -> Fraction | None:
    content = box.content or ""
    number = _sole_number(content)
    # In LaTeX, `2,5` is a list, and the decimal comma is `2{,}5`.
    return None if number is None or (_may_be_list(number) and "{,}" not in content) else number.value


def _around(text: str, box: Box) -> tuple[str, str]:
    """What stands before and after a box, in plain notation."""
    before = re.sub(r"\\(?:boxed|fbox)\s*\{\s*\Z", "{", text[: box.start][-_AROUND_BOX:])
    after = text[box.end : box.end + _AROUND_BOX]
    # First as one text, for commands that enclose the box. Then beside a digit, for the rules that need one.
    before, _, after = plain_notation(f"{before}\1{after}").partition("\1")
    return plain_notation(f"{before}1")[:-1], plain_notation(f"1 {after}")[1:]


def _sole_number(text: str) -> Number | None:
    """The number that a text consists of, but for units and words. Of an equation, that is its right side."""
    text = plain_notation(text).strip()
    left, _, right = text.rpartition("=")
    if "=" in left and _ALTERNATIVES.search(left.partition("=")[2]):
        return None
    if left.endswith(("<", ">", "!")):
        return None
    numbers = find_numbers("=" + right)
    if len(numbers) != 1:
        return None
    match = numbers[0].match
    rest = f"{match.string[: match.start()]} {match.string[match.end() :]}"
    return numbers[0] if _DECORATION.fullmatch(rest) and not _BOUND.search(rest) else None
