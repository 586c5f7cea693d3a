"""The built-in reward for problems whose answer is a number."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
# A dash after an operand is a subtraction or a range, not a sign.
_NUMBER = re.compile(rf"((?<![\w)])-\$?)?({_DIGITS}(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?:/({_DIGITS}))?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}")
_BOXED = re.compile(r"\\boxed\{([^{}]*)\}")
# What may surround a reference answer: a currency, a percent sign, words. Not \sqrt or ^, which change its value.
_DECORATION = re.compile(r"[\w\s$€£¥%°.,:=*'\"()]*")


def numeric_reward(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[float]:
    """1 where a reply's final number equals the answer, else 0.

    The final number is the first after the last `####`, else the last in the last `\\boxed{}`, else the last of all.
    """
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [float(final_number(text) == reference_number(each)) for text, each in zip(texts, answer, strict=True)]


def final_number(text: str) -> Fraction | None:
    text = _normalise(text)
    if "####" in text and (marked := _NUMBER.match(text.rpartition("####")[2].lstrip(" \n$*"))):
        return _value(marked)
    for part in [*_BOXED.findall(text)[-1:], text]:
        if matches := list(_NUMBER.finditer(part)):
            return _value(matches[-1])
    return None


def reference_number(answer: Any) -> Fraction:
    """The number that a dataset gives as its answer. Anything that could be read in two ways is an error."""
    text = _normalise(str(answer))
    text = text.rpartition("####")[2] if "####" in text else (_BOXED.findall(text) or [text])[-1]
    matches = list(_NUMBER.finditer(text))
    if isinstance(answer, str | int | float) and len(matches) == 1 and _DECORATION.fullmatch(_NUMBER.sub("", text)):
        value = _value(matches[0])
        if value is not None:
            return value
    raise ValueError(f"the answer {answer!r:.60} is not one number, and marks none with `####` or `\\boxed{{}}`")


def _normalise(text: str) -> str:
    text = text.replace("\u2212", "-").replace("{,}", ",").replace("\\$", "$").replace("\\%", "%")
    return _FRACTION.sub(r"\1/\2", text)


def _value(match: re.Match[str]) -> Fraction | None:
    sign, top, bottom = match.groups()
    numerator, denominator = (Fraction(Decimal(each.replace(",", ""))) for each in (top, bottom or "1"))
    return (-numerator if sign else numerator) / denominator if denominator else None
