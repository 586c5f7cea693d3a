"""The built-in reward for problems whose answer is a number."""

import re
from collections.abc import Sequence
from fractions import Fraction
from numbers import Number as AnyNumber
from typing import Any

from ding_llm.data import Problem
from ding_llm.errors import InputError

from .notation import plain_notation
from .numbers import Number, find_numbers
from .text import Box, answer_text, boxes, sole_value, stated_answer

_HEADING = re.compile(r"[.):][ \t]+\S")
_ALTERNATIVES = re.compile(r"[,;] |,[A-Za-z]|\b(?:or|and)\b")
_SIGN_BEFORE_BOX, _FACTOR_AFTER_BOX = re.compile(r"(?<!-)-\Z"), re.compile(r" ?(?:\^ ?\{?\d|\\(?:sqrt|pi)(?![a-z]))")
_BETWEEN_CHOICES = re.compile(r" *(?:,|,? *(?:or|and)) *")
# What may surround the number in a box: words, and the punctuation of sentences and units.
_DECORATION = re.compile(r"(?:[^\W\d]|[\s.,:=*'\"()\[\]{}%°¢/~。-]|(?<=[A-Za-z])\d)*")
_BOUND = re.compile(
    r"\b(?:than|at (?:least|most)|or|under|over|above|below|up to|half|minus|negative)\b", re.IGNORECASE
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
    if number.has_decimal_comma and _LIST_OR_DECIMAL.fullmatch(number.match["digits"]):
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
    # "5 million" may be the 5 of a question that asks for millions.
    if number is None or number.value is None or number.match["scale"]:
        raise ValueError(f"the answer {answer!r:.60} is not one number, and marks none with `####` or `\\boxed{{}}`")
    return number


def _boxed_value(text: str, found: Sequence[Box]) -> Fraction | None:
    """The number in the last box, unless that is part of a formula, or is offered beside another."""
    if _SIGN_BEFORE_BOX.search(text[: found[-1].start][-2:]) or _FACTOR_AFTER_BOX.match(text, found[-1].end):
        return None
    numbers = [_sole_number(box.content or "") for box in found]
    values = [number.value if number else None for number in numbers]
    hedged = values[0] != values[-1] and _BETWEEN_CHOICES.fullmatch(
        plain_notation(text[found[0].end : found[-1].start])
    )
    return None if hedged else values[-1]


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
