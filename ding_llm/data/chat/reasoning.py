"""Tells a reply's reasoning from its answer, however the model marks them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .call_forms import split_calls

# Tags that a prompt can ask for.
_TAG = r"(?i:(?:\w{1,12}[:_])?(?:think(?:ing)?|thoughts?|reasoning)|scratchpad|analysis)\|? ?>"
# The marks of Mistral, Kimi, Cohere, OpenThinker, Apertus, Gemma and Unsloth's notebooks.
_PAIRS = {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>thought": "<channel|>",
    "<start_working_out>": "<end_working_out>",
}
# gpt-oss, Inkling and Muse write a reply as several messages. One holds the reasoning, and the next ends it.
_REASONING_MESSAGE = r"<\|channel\|>analysis<\|message\|>|<\|content_thinking\|>| ?to=self<\|message\|>"
_NEXT_MESSAGE = (
    r"<\|end\|><\|start\|>assistant(?:<\|channel\|>final<\|message\|>)?|<\|channel\|>final<\|message\|>"
    r"|<\|end_message\|><\|message_model\|>(?:<\|content_text\|>)?"
    r"|<\|eom\|><\|start\|>assistant(?: to=user<\|message\|>)?| ?to=user<\|message\|>"
)
_COMMENTARY = re.compile(r"(?:<\|channel\|>| ?to=)commentary<\|message\|>")
_FAMILY_OPEN = "|".join([r"<\|channel>thought\n", *map(re.escape, _PAIRS), _REASONING_MESSAGE])
_FAMILY_CLOSE = "|".join([*map(re.escape, _PAIRS.values()), _NEXT_MESSAGE])
# A tag in quotes is only spoken of. A code fence beside it is no quote.
_OPEN = re.compile(rf"(?:(?<![`\"'])|(?<=```))<\|?{_TAG}|{_FAMILY_OPEN}")
_CLOSE = re.compile(rf"(?:(?<!`)|(?<=```))<\|?/{_TAG}|<\|?/{_TAG}(?!`)|{_FAMILY_CLOSE}")
_MARK = re.compile(f"{_OPEN.pattern}|{_CLOSE.pattern}")
_OPEN_AT_END = re.compile(rf"(?:{_OPEN.pattern})\s*\Z")
_BARE_MARKS = rf"(?:(?!{_NEXT_MESSAGE})(?:{_MARK.pattern})\s*)+"
_MARKS_AT_START = re.compile(rf"\s*{_BARE_MARKS}")
_MARKS_AT_END = re.compile(rf"{_BARE_MARKS}\Z")
_CALL_TOKEN = re.compile(r"[<\[][^<>\s]{0,12}(?:tool.?call|function.?call|_action)", re.IGNORECASE)
_PROMPT_TAIL_TOKENS = 24
_PROMPT_TAIL_CHARACTERS = 120


class SplitReply(NamedTuple):
    reasoning: str
    """Without its marks. Empty if there is none."""
    answer: str
    """The last text outside the reasoning. Empty if there is none."""


def split_reasoning(text: str) -> SplitReply:
    """Split a reply, such as `Experience.completion`, into its reasoning and its answer."""
    start, end = answer_span(text)
    return SplitReply(_MARK.sub("", text[:start] + text[end:]).strip(), text[start:end])


def answer_span(text: str) -> tuple[int, int]:
    """Where the answer lies: in the last stretch of text that is outside the reasoning, and not blank."""
    return _scan(text)[0]


def _scan(text: str) -> tuple[tuple[int, int], list[str]]:
    """The answer's span, and the marks that are still open at the end, outermost first."""
    span = (0, 0)
    start = 0
    opened: dict[str, str] = {}
    for mark in _MARK.finditer(text):
        name = with_think_tags(mark[0]).strip("<|/ >").lower()
        if _OPEN.fullmatch(mark[0]):
            if not opened and text[start : mark.start()].strip():
                span = start, mark.start()
            opened.setdefault(name, mark[0])
            continue
        if not opened:  # The prompt opened the reasoning, so all of this was part of it.
            span = (0, 0)
        while opened:  # It also closes whatever was opened inside it.
            innermost, _ = opened.popitem()
            if innermost == name:
                break
        start = mark.end()
    if not opened and (text[start:].strip() or span == (0, 0)):
        span = start, len(text)
    return span, list(opened.values())


def marks_in(text: str) -> tuple[list[str], list[str]]:
    """The marks in a text that open reasoning, and those that close it."""
    return _OPEN.findall(text), _CLOSE.findall(text)


def open_marks(text: str) -> str:
    """The marks of the reasoning that is still open at the text's end."""
    return "".join(_scan(text)[1])


def is_reasoning(text: str) -> bool:
    """Whether the text ends inside the reasoning."""
    return bool(open_marks(text))


def closing_of(opening: str) -> str:
    """The mark that closes what this mark opens."""
    tag = opening.strip()
    return _PAIRS.get(tag) or re.sub(r"^<\|?", r"\g<0>/", tag)


def split_leading_marks(text: str) -> tuple[str, str]:
    """The marks that stand before a turn's first word, such as `<think></think>`, and the rest."""
    marks = _MARKS_AT_START.match(text)
    return (marks[0], text[marks.end() :]) if marks else ("", text)


def split_trailing_marks(prompt: str) -> tuple[str, str]:
    """A prompt without the marks on which it ends, and those."""
    marks = _MARKS_AT_END.search(prompt, max(len(prompt) - _PROMPT_TAIL_CHARACTERS, 0))
    return (prompt[: marks.start()], marks[0]) if marks else (prompt, "")


def leading_reasoning(text: str, opening: str) -> SplitReply | None:
    """The reasoning with which the text begins, after this mark, and all that follows it. None if it has none."""
    before, found, rest = text.partition(opening.strip())
    if before.strip() or not found:
        return None
    ends = (mark for mark in _CLOSE.finditer(rest) if not is_reasoning(opening + rest[: mark.end()]))
    end = next(ends, None)
    return SplitReply(rest[: end.start()].strip(), rest[end.end() :].lstrip()) if end else SplitReply(rest.strip(), "")


def with_opener(text: str, opener: str) -> str:
    """A reply with the prompt's `reasoning_opener` before it, unless the model has written one too."""
    return text if _OPEN.match(text.lstrip()) else opener + text


def with_think_tags(text: str) -> str:
    """The text with a model family's own marks written as `<think>` and `</think>`."""
    return re.sub(_FAMILY_CLOSE, "</think>", re.sub(_FAMILY_OPEN, "<think>", text))


def reasoning_opener(tokenizer: Any, prompt: Sequence[int], messages: Any = None) -> str:
    """The mark with which the prompt leaves the model in its reasoning, or else "".

    A chat template puts it at the prompt's end. It may also stand in an assistant message that ends `messages`.
    """
    if mark := _OPEN_AT_END.search(tokenizer.decode(list(prompt[-_PROMPT_TAIL_TOKENS:]))):
        return with_think_tags(mark[0])
    if isinstance(messages, list) and messages and messages[-1]["role"] == "assistant":
        prefill = str(messages[-1].get("content") or "")
        return with_think_tags(open_marks(prefill))
    return ""


def decode_reply(tokenizer: Any, ids: Sequence[int], opener: str = "") -> str:
    """A reply as text in which `split_reasoning` can still find the reasoning, and `read_calls` the tool calls.

    It begins with the prompt's `reasoning_opener`. Marks that are special tokens become `<think>` tags, a call stays
    as it was written, and other special tokens are left out.
    """
    text: str = tokenizer.decode(ids, skip_special_tokens=True)
    whole: str = tokenizer.decode(ids)
    if whole == text:
        return with_opener(text, opener)
    calls, last = split_calls(whole, open_marks, opener)
    if not (calls or _CALL_TOKEN.search(whole)) and _MARK.findall(whole) == _MARK.findall(text):
        return with_opener(text, opener)
    text = ""
    for call in calls:
        before = _COMMENTARY.sub("", call.before)
        with_new_line = re.sub(rf"(?:{_NEXT_MESSAGE})\Z", "\n", before)
        if not is_reasoning(opener + text + with_new_line):  # The call's message ends no reasoning.
            before = with_new_line
        text += _without_special_tokens(tokenizer, before) + call.text
    text += _without_special_tokens(tokenizer, last)
    if not opener and re.match(_NEXT_MESSAGE, whole):  # The reply begins with the message that holds its answer.
        text = text.removeprefix("</think>")
    return with_opener(text, opener)


def call_tokens(tokenizer: Any) -> list[str]:
    """The special tokens that, by their names, belong to a tool call."""
    return [token for token in _special_tokens(tokenizer) if _CALL_TOKEN.search(token)]


def _special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def _without_special_tokens(tokenizer: Any, text: str) -> str:
    """The text without them, but for the marks of reasoning, and for those of a call whose form is unknown."""
    text = with_think_tags(text)
    for token in _special_tokens(tokenizer):
        if token in text and not (_MARK.fullmatch(token) or _CALL_TOKEN.search(token)):
            text = text.replace(token, "")
    return text
