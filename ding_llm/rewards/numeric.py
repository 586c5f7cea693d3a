"""The built-in reward for problems whose answer is a number."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from .text import reply_text, sole_value, tagged_answer

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
# A dash after an operand is a subtraction or a range, not a sign.
_NUMBER = re.compile(rf"((?<![\w)])-\$?)?({_DIGITS}(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?:/({_DIGITS}))?")
_FRACTION = re.compile(r"(?:(?<![\d.])(\d{1,9}) ?)?\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_HEADING = re.compile(r"[.):]\**[ \t]+\S")
# What may surround a reference answer: a currency, a percent sign, words that stand apart from it.
_DECORATION = re.compile(
    r"(?:[A-Za-z\s$€£¥.,:=*'\"(]*[\s$€£¥:=*'\"(])?#(?:[\s$€£¥%°.,*'\")][A-Za-z\s$€£¥%°.,*'\"()]*)?"
)
_CHANGES_VALUE = re.compile(
    r"[\^π√]|[a-z]\(|\b(sqrt|pi|dozen|hundred|thousand|[mb]illion|trillion|half|minus|negative)s?\b", re.IGNORECASE
)


def numeric_reward(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[float]:
    """1 where a reply's final number equals the answer, else 0.

    The final number is the first after the last `####`, else the last in the last `\\boxed{}`, else the last of all.
    Of a reply with `<answer>` tags, only the last ones are read.
    """
    texts = map(reply_text, completions)
    return [float(final_number(text) == reference_number(each)) for text, each in zip(texts, answer, strict=True)]


def final_number(text: str) -> Fraction | None:
    tagged = tagged_answer(text)
    text = _normalise(text if tagged is None else tagged)
    after = text.rpartition("####")[2].lstrip(" \n$*") if "####" in text else ""
    # "#### 2. Add them" is a Markdown heading.
    if (marked := _NUMBER.match(after)) and not _HEADING.match(after, marked.end()):
        return _value(marked)
    boxed = _BOXED.findall(text)[-1:]
    if boxed and _CHANGES_VALUE.search(boxed[0]):
        return None
    for part in [*boxed, text]:
        if matches := list(_NUMBER.finditer(part)):
            return _value(matches[-1])
    return None


def reference_number(answer: Any) -> Fraction:
    """The number that a dataset gives as its answer. Anything that could be read in two ways is an error."""
    answer = sole_value(answer)
    text = _normalise(tagged_answer(str(answer)) or str(answer))
    text = text.rpartition("####")[2] if "####" in text else (_BOXED.findall(text) or [text])[-1]
    match = _NUMBER.search(text) if isinstance(answer, str | int | float) else None
    if match and _DECORATION.fullmatch(_NUMBER.sub("#", text)) and not _CHANGES_VALUE.search(text):
        value = _value(match)
        if value is not None:
            return value
    raise ValueError(f"the answer {answer!r:.60} is not one number, and marks none with `####` or `\\boxed{{}}`")


def _normalise(text: str) -> str:
    for old, new in (("\u2212", "-"), ("{,}", ","), ("\\$", "$"), ("\\%", "%"), ("^\\circ", "°"), ("^{\\circ}", "°")):
        text = text.replace(old, new)
    return _FRACTION.sub(_as_ratio, _TEXT.sub(r" \1 ", text))


def _as_ratio(match: re.Match[str]) -> str:
    whole, top, bottom = match.groups()
    if whole and (top + bottom).isdigit() and len(top + bottom) < 20:
        return f"{int(whole) * int(bottom) + int(top)}/{bottom}"
    return f"{whole} {top}/{bottom}" if whole else f"{top}/{bottom}"


def _value(match: re.Match[str]) -> Fraction | None:
    sign, top, bottom = match.groups()
    numerator, denominator = (Fraction(Decimal(each.replace(",", ""))) for each in (top, bottom or "1"))
    return (-numerator if sign else numerator) / denominator if denominator else None
