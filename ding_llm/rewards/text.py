"""Built-in rewards for a reply's text, form and length."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from ding_llm.data.chat.reasoning import split_reasoning, with_think_tags
from ding_llm.errors import InputError

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TEXT = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
# With a leading zero it is a code, such as 007, rather than a number.
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d+)?|\.\d+)(e[-+]?\d{1,3})?")
# Each tag once, so that a reply cannot hedge with several answers.
_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
_THINK_ANSWER = rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>"


class Box(NamedTuple):
    content: str | None
    """None if it is never closed."""
    start: int
    end: int


def reply_text(completion: Any) -> str:
    """A completion's text; of several messages, the assistant's last."""
    if isinstance(completion, str):
        return completion
    for message in reversed(completion):
        if message.get("role", "assistant") == "assistant":
            return message.get("content") or ""
    return ""


def answer_text(completion: Any) -> str:
    """A completion's text without its reasoning."""
    return split_reasoning(reply_text(completion)).answer


def stated_answer(text: str) -> str:
    """What the last `<answer>` tags hold, or else the whole text."""
    tagged = tagged_answer(text)
    return text if tagged is None else tagged


def boxes(text: str) -> list[Box]:
    """The last few `\\boxed{}` of a text. An empty one only speaks of boxes, and is left out."""
    openings = [box for box in _BOX.finditer(text) if not text.startswith("}", box.end())]
    return [_box(opening) for opening in openings[-8:]]


def _box(opening: re.Match[str]) -> Box:
    text = opening.string
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return Box(text[opening.end() : brace.start()], opening.start(), brace.end())
    return Box(None, opening.start(), len(text))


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
    Reasoning is not read. Decimal numbers are compared by value.
    """
    replies = map(_normalized, map(reply_text, completions))
    return [float(reply in exact_answers(given)) for reply, given in zip(replies, answer, strict=True)]


def exact_answers(answer: Any) -> list[str | Decimal]:
    """All that counts as right, which an empty reply never does."""
    value = sole_value(answer)
    value = value.tolist() if hasattr(value, "tolist") else value
    options = map(sole_value, value) if isinstance(value, list | tuple) else [value]
    normalized = [_normalized(str(option)) for option in options if option is not None]
    right = [option for option in normalized if option != ""]
    if not right:
        raise ValueError(f"the answer {answer!r:.60} is empty")
    return right


def _normalized(text: str) -> str | Decimal:
    text = _TEXT.sub(r"\1", _marked(stated_answer(answer_text(text))))
    text = " ".join(text.casefold().split())
    text = text.removesuffix(".").rstrip() or text
    return Decimal(text) if _DECIMAL.fullmatch(text) else text


def _marked(text: str) -> str:
    """What the last `\\boxed{}` or `####` marks, or else the whole text."""
    found = boxes(text)
    if found and found[-1].start > text.rfind("####"):
        return found[-1].content or text
    return text.rpartition("####")[2].strip().partition("\n")[0] if "####" in text else text


class FormatReward:
    """1 where the whole reply, stripped, matches a regular expression, in which `.` matches line ends too.

    `<think>` tags in the pattern also stand for a model family's own marks of reasoning.
    """

    __name__ = "format"

    def __init__(self, pattern: str = _THINK_ANSWER) -> None:
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise InputError(f"{pattern!r} is no regular expression: {error}. Correct it.") from None

    def __call__(self, completions: Sequence[Any]) -> list[float]:
        texts = [reply_text(completion).strip() for completion in completions]
        return [float(any(map(self._pattern.fullmatch, {text, with_think_tags(text)}))) for text in texts]


class LengthReward:
    """1 for a reply of `target_tokens`, falling in a line to 0 at `span_tokens` more or fewer."""

    __name__ = "length"

    def __init__(self, target_tokens: int = 0, span_tokens: int = 256) -> None:
        if target_tokens < 0 or span_tokens < 1:
            raise InputError("target_tokens must be 0 or more, and span_tokens 1 or more.")
        self._target = target_tokens
        self._span = span_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [max(1 - abs(len(ids) - self._target) / self._span, 0.0) for ids in completion_ids]
