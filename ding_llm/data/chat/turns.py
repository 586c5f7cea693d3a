"""Splits a conversation's text where the model takes over: into its prompt, and what it has to write.

A template spells a finished turn, which need not continue its own generation prompt. That prompt may open or close
the reasoning, and earlier turns may be shown differently once another follows.
"""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from .messages import parts_of, text_of
from .reasoning import (
    closing_of,
    is_reasoning,
    leading_reasoning,
    marks_in,
    split_leading_marks,
    split_trailing_marks,
)
from .template import Messages
from .template_probe import REASONING_FIELDS, ReasoningForm, shared_start, squeezed

# These mark a place in a message, and the end of the one before it, to be found in the rendered text.
_HERE, _BORDER = "\ufdd2\ufded", "\ufdd3\ufdec"


class Unusable(Exception):
    """A row that has nothing to train on. The message says why, to follow "because"."""


class Turn(NamedTuple):
    prompt: str
    reply: str
    """With all that the template writes after it."""


class TurnWriter:
    """Spells the last message of a conversation, which is the assistant's, with one template."""

    def __init__(self, render: Callable[..., str], reasoning: ReasoningForm | None) -> None:
        self._render = render
        self._form = reasoning

    def turn(self, messages: Messages) -> Turn:
        """The prompt is the one that sampling gives, unless that leaves no place for the message's reasoning."""
        *earlier, message = messages
        prompt = self._render(earlier, add_generation_prompt=True)
        head, marks = split_trailing_marks(prompt)
        start, body = self._after_head(head, earlier, message)
        content = self._whole_content(message)
        if self._is_cut_short(message, content, body):
            stand_in = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            start, around = self._after_head(head, earlier, stand_in | {"content": _HERE})
            before, found, after = around.partition(_HERE)
            body = split_trailing_marks(before)[0] + content + after if found else body

        if (start + body).startswith(prompt):
            return Turn(prompt, (start + body)[len(prompt) :])
        if start != head:  # The generation prompt opens something unknown, which a finished turn does not show.
            return Turn(start, body)
        own_marks, rest = split_leading_marks(body)
        if is_reasoning(own_marks) and is_reasoning(marks):
            return Turn(prompt, rest)
        if is_reasoning(own_marks) or self._has_own_marks(rest):
            return Turn(head, body)
        return Turn(prompt, self._form.closing + rest if self._form and is_reasoning(marks) else rest)

    def prefilled(self, messages: Messages) -> str:
        """The prompt from which the model continues the last message."""
        *earlier, message = messages
        content = text_in(message)
        openings = marks_in(content)[0]
        if not (openings and earlier):
            return self._render(messages, continue_final_message=True)
        # The prefill takes the place of the template's own marks, which would stand beside it or close it.
        opening = openings[0]
        thought = opening + _HERE + closing_of(opening) + "A"
        before = "".join(self.turn([*earlier, {"role": "assistant", "content": thought}])).partition(_HERE)[0]
        return before.rpartition(opening.strip())[0] + content

    def rest_of(self, messages: Messages, prefill: str) -> Turn:
        """The turn in which the model is given the start of the last message, and writes the rest."""
        *earlier, message = messages
        whole = self.turn([*earlier, message | {"content": prefill + _HERE + text_in(message)[len(prefill) :]}])
        prompt = self.prefilled([*earlier, {"role": "assistant", "content": prefill}])
        return Turn(prompt, whole.reply.partition(_HERE)[2])

    def _after_head(self, head: str, earlier: Messages, message: dict[str, Any]) -> Turn:
        """As much of the turn's `head` as a finished turn has, and what follows that."""
        text = self._render([*earlier, message])
        if text.startswith(head):
            return Turn(head, text[len(head) :])
        *first, last = earlier
        marked = [*first, last | {"content": [*parts_of(last.get("content")), {"type": "text", "text": _BORDER}]}]
        prompt = self._render(marked, add_generation_prompt=True)
        _, in_prompt, asked = split_trailing_marks(prompt)[0].rpartition(_BORDER)
        _, in_text, shown = self._render([*marked, message]).rpartition(_BORDER)
        if not (in_prompt and in_text):
            raise Unusable("the chat template marks no assistant span")
        if (body := text_after(shown, asked)) is not None:
            return Turn(head, body)
        shared = shared_start(asked, shown)
        return Turn(head.removesuffix(asked[len(shared) :]), shown[len(shared) :])

    def _whole_content(self, message: dict[str, Any]) -> str:
        """The message's content, with its reasoning and both of the marks around that."""
        content, form = text_in(message), self._form
        if form and (reasoning := reasoning_in(message)):
            return form.opening + reasoning + form.closing + content
        if form and form.closing.strip() in content and form.opening.strip() not in content:
            return form.opening + content
        return content

    def _is_cut_short(self, message: dict[str, Any], content: str, body: str) -> bool:
        """Whether the template shows the message with a part missing, or with marks that it does not have."""
        if not (self._form and self._has_own_marks(content)):
            return not message.get("tool_calls") and squeezed(content) not in squeezed(body)
        split = leading_reasoning(content, self._form.opening)
        if not (split and self._form.field) or is_reasoning(content):
            return True
        shown = squeezed(body)
        return squeezed(split.reasoning) not in shown or squeezed(split.answer) not in shown

    def _has_own_marks(self, text: str) -> bool:
        return self._form is not None and self._form.opening.strip() in text


def with_reasoning_in_field(message: dict[str, Any], form: ReasoningForm, content_too: bool) -> dict[str, Any]:
    """An assistant's message with its reasoning where the template looks. With `content_too`, all of it counts."""
    assert form.field
    reasoning, content = reasoning_in(message), text_in(message)
    split = None if reasoning else leading_reasoning(content, form.opening)
    if split and (content_too or is_reasoning(content) or not form.reads_content):
        reasoning, content = split
    elif not (reasoning or content_too):
        return message
    if content_too:
        reasoning, content = f"{reasoning}\n\n{content}".strip(), ""
    return message | {"content": content} | ({form.field: reasoning} if reasoning else {})


def with_prefill(prefill: str, reply: str) -> str:
    """A prefill and the reply that continues it. Where both open the reasoning, it is opened once."""
    marks, rest = split_leading_marks(reply)
    if is_reasoning(prefill) and is_reasoning(marks):
        return prefill + (text_after(reply, prefill) or rest)
    return prefill + reply


def reasoning_in(message: dict[str, Any]) -> str:
    """The reasoning that a message has beside its content."""
    return next((value for key in REASONING_FIELDS if isinstance(value := message.get(key), str) and value), "")


def text_in(message: dict[str, Any]) -> str:
    return text_of(message.get("content"))


def text_after(text: str, start: str) -> str | None:
    """What follows `start`, or None if the text does not begin with that. Other spacing is no difference."""
    if text.startswith(start):
        return text[len(start) :]
    visible = squeezed(start)
    ends = [character.end() for character in islice(re.finditer(r"\S", text), len(visible))]
    end = ends[-1] if ends else 0
    if squeezed(text[:end]) != visible:
        return None
    return text[end:].lstrip() if start[-1:].isspace() else text[end:]
