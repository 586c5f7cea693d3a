"""Built-in rewards for a reply's text, form and length."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import InputError

_MARKED = re.compile(r"<answer>(.*?)</answer>|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|####([^\n]*)", re.DOTALL)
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


def exact_match(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where a reply is the answer, or one of a list of them, whatever its case, spacing and final full stop.

    If a text marks an answer with `<answer>`, `\\boxed{}` or `####`, the last such part counts.
    """
    accepted = [list(map(_plain, each if isinstance(each, list | tuple) else [each])) for each in answer]
    return [float(_plain(reply_text(each)) in right) for each, right in zip(completions, accepted, strict=True)]


def _plain(value: Any) -> str:
    marked = _MARKED.findall(text := str(value))
    return " ".join(("".join(marked[-1]) if marked else text).casefold().split()).removesuffix(".")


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
