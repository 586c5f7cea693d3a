"""Built-in rewards for a reply's text, form and length."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from ..errors import InputError

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_MARK = re.compile(r"\\boxed\s*\{|####")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
# With a leading zero it is a code, such as 007, rather than a number.
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d+)?|\.\d+)(e[-+]?\d{1,3})?")
# Each tag once, so that a reply cannot hedge with several answers.
_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
_THINK_ANSWER = rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>"


def reply_text(completion: Any) -> str:
    """A completion's text; of several messages, the assistant's last."""
    if isinstance(completion, str):
        return completion
    return next(
        (each.get("content") or "" for each in reversed(completion) if each.get("role", "assistant") == "assistant"), ""
    )


def tagged_answer(text: str) -> str | None:
    """What the last `<answer>` tags hold."""
    found: list[str] = _TAGGED.findall(text)
    return found[-1] if found else None


def sole_value(answer: Any) -> Any:
    """The answer, or what a mapping such as `{"target": ...}` holds."""
    if not isinstance(answer, Mapping):
        return answer
    if len(answer) != 1:
        raise ValueError(f"the answer has the keys {list(answer)!s:.60}; name one, as in data.answer_key=column.key")
    return sole_value(*answer.values())


def exact_match(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where a reply is the answer, or one of a list of them, whatever its case, spacing and final full stop.

    Of a text with `<answer>` tags, only the last ones count; and then the last `\\boxed{}` or `####`, if it has one.
    Decimal numbers are compared by value.
    """
    replies = (_plain(reply_text(each)) for each in completions)
    return [float(reply in exact_answers(each)) for reply, each in zip(replies, answer, strict=True)]


def exact_answers(answer: Any) -> list[str | Decimal]:
    """All that counts as right, which an empty reply never does."""
    value = sole_value(answer)
    value = value.tolist() if hasattr(value, "tolist") else value
    given = map(sole_value, value) if isinstance(value, list | tuple) else [value]
    if not (right := [plain for each in given if each is not None and (plain := _plain(str(each))) != ""]):
        raise ValueError(f"the answer {answer!r:.60} is empty")
    return right


def _plain(text: str) -> str | Decimal:
    tagged = tagged_answer(text)
    text = _TEXT.sub(r"\1", _marked(text if tagged is None else tagged))
    text = " ".join(text.casefold().split())
    text = text.removesuffix(".").rstrip() or text
    return Decimal(text) if _DECIMAL.fullmatch(text) else text


def _marked(text: str) -> str:
    if not (marks := list(_MARK.finditer(text))):
        return text
    rest, depth = text[marks[-1].end() :], 1
    if marks[-1][0] == "####":
        return rest.strip().partition("\n")[0]
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return text


class FormatReward:
    """1 where the whole reply, stripped, matches a regular expression, in which `.` matches line ends too."""

    __name__ = "format"

    def __init__(self, pattern: str = _THINK_ANSWER) -> None:
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise InputError(f"{pattern!r} is no regular expression: {error}. Correct it.") from None

    def __call__(self, completions: Sequence[Any]) -> list[float]:
        return [float(bool(self._pattern.fullmatch(reply_text(each).strip()))) for each in completions]


class LengthReward:
    """1 for a reply of `target_tokens`, falling in a line to 0 at `span_tokens` more or fewer."""

    __name__ = "length"

    def __init__(self, target_tokens: int = 0, span_tokens: int = 256) -> None:
        if target_tokens < 0 or span_tokens < 1:
            raise InputError("target_tokens must be 0 or more, and span_tokens 1 or more.")
        self._target, self._span = target_tokens, span_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [max(1 - abs(len(ids) - self._target) / self._span, 0.0) for ids in completion_ids]
