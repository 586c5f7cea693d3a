"""Tells a reply's reasoning from its answer, however the model marks them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

# Tags that a prompt can ask for, and the marks of model families: Mistral, Kimi, Cohere, OpenThinker, Apertus,
# Gemma, gpt-oss, Inkling, Muse and Unsloth's notebooks.
_TAG = r"(?i:(?:\w{1,12}[:_])?(?:think(?:ing)?|thoughts?|reasoning)|scratchpad|analysis)\|? ?>"
_FAMILY_OPEN = (
    r"\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|inner_prefix\|>|<\|channel>thought\n?"
    r"|<\|channel\|>analysis<\|message\|>|<\|content_thinking\|>| ?to=self<\|message\|>|<start_working_out>"
)
_FAMILY_CLOSE = (
    r"\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>|<\|inner_suffix\|>|<channel\|>"
    r"|<\|end\|><\|start\|>assistant(?:<\|channel\|>final<\|message\|>)?|<\|channel\|>final<\|message\|>"
    r"|<\|end_message\|><\|message_model\|>(?:<\|content_text\|>)?"
    r"|<\|eom\|><\|start\|>assistant(?: to=user<\|message\|>)?| ?to=user<\|message\|>|<end_working_out>"
)
# A tag in quotes is only spoken of. A code fence beside it is no quote.
_OPEN = re.compile(rf"(?:(?<![`\"'])|(?<=```))<\|?{_TAG}|{_FAMILY_OPEN}")
_CLOSE = re.compile(rf"(?:(?<!`)|(?<=```))<\|?/{_TAG}|<\|?/{_TAG}(?!`)|{_FAMILY_CLOSE}")
_MARK = re.compile(f"{_OPEN.pattern}|{_CLOSE.pattern}")
_OPEN_AT_END = re.compile(rf"(?:{_OPEN.pattern})\s*\Z")
_PROMPT_TAIL_TOKENS = 24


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
        return with_think_tags("".join(_scan(prefill)[1]))
    return ""


def decode_reply(tokenizer: Any, ids: Sequence[int], opener: str = "") -> str:
    """A reply as text without special tokens, in which `split_reasoning` can still find the reasoning.

    Marks that are special tokens become `<think>` tags, and the text begins with the prompt's `reasoning_opener`.
    """
    text: str = tokenizer.decode(ids, skip_special_tokens=True)
    whole: str = tokenizer.decode(ids)
    if whole != text and _MARK.findall(whole) != _MARK.findall(text):
        # A family that names the channel of each message may begin with that of the answer.
        text = with_think_tags(whole) if opener else with_think_tags(whole).removeprefix("</think>")
        for token in tokenizer.added_tokens_decoder.values():
            if token.special and token.content in text and not _MARK.fullmatch(token.content):
                text = text.replace(token.content, "")
    return text if _OPEN.match(text.lstrip()) else opener + text
