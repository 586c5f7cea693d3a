"""Turns a growing conversation into token ids, without tokenising again what the model wrote."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ding_llm.data.images import ImageSpan
from ding_llm.data.problems import Problem

from .encoder import PromptEncoder
from .reasoning import split_leading_marks
from .template import Messages
from .tool_text import with_calls_as_text
from .turns import Turn, Unusable, reasoning_in, text_after


@dataclass
class Reply:
    """A turn that the model wrote."""

    context: str
    """The rendered prompt."""
    tokens: list[int]
    """The prompt's ids, and the reply's."""
    start: int
    """Where the reply's begin."""
    prefill: str
    """The start of its message, which the model was given."""
    text: str
    """What the model wrote, as `decode_reply` shows it."""
    index: int
    """Its place among the messages."""
    message: dict[str, Any]
    content: Any
    """The message's content, before any edit."""


class Conversation:
    """Remembers the model's replies, so that a later prompt which shows one unchanged has its ids.

    Episodes and supervised examples both go through it, which gives each turn the same context in either.
    """

    def __init__(self, encoder: PromptEncoder, stop_ids: Collection[int], problem: Problem) -> None:
        self.encoder = encoder
        self.problem = problem
        self.replies: list[Reply] = []
        self._declared_stop_ids = frozenset(stop_ids)

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.encoder.stop_ids(self.problem, self._declared_stop_ids)

    def tokens_of(self, text: str, messages: Messages, plain: bool = False) -> list[int]:
        """The ids of the messages' text. From where the template has rewritten history, they are new."""
        for reply in reversed(self.replies):
            if (rest := self._text_after(reply, text, messages)) is not None:
                return self.joined(reply.tokens, rest)
        return self.encoder.tokenize(text, self.problem, plain)

    def image_spans(self, tokens: list[int], messages: Messages) -> list[ImageSpan]:
        """Where the messages' images stand among their ids."""
        kept = (reply for reply in self.replies if tokens[: len(reply.tokens) - 1] == reply.tokens[:-1])
        return self.encoder.image_spans(tokens, messages, (slice(reply.start, len(reply.tokens)) for reply in kept))

    def ids_of(self, turn: Turn, message: dict[str, Any]) -> list[int]:
        """The ids that the model has to write for a message, up to the one that stops it, if they hold that."""
        context = self.encoder.tokenize(turn.prompt, self.problem, plain=False)
        whole = self.encoder.tokenize(turn.prompt + turn.reply, self.problem, plain=False)
        ids = self.encoder.ids_after(context, whole, turn.reply, self.problem)
        stop_ids = self.stop_ids
        # The message's own text may spell stop tokens, and the template's comes after those.
        own_text = f"{reasoning_in(message)}{message.get('content') or ''}{message.get('tool_calls') or ''}"
        own_ids = self.encoder.tokenizer.encode(own_text, add_special_tokens=False, verbose=False)
        spelled = sum(token in stop_ids for token in own_ids)
        stops = [index for index, token in enumerate(ids) if token in stop_ids]
        return ids[: stops[spelled] + 1] if len(stops) > spelled else ids

    def joined(self, tokens: list[int], rest: str) -> list[int]:
        """A reply's tokens and the text after it, which begins with the template's end of turn."""
        if tokens[-1] not in self.stop_ids:
            return tokens + self._ids(rest)
        stop = self.encoder.tokenizer.decode(tokens[-1:])
        if not rest or rest.lstrip().startswith(stop):
            return tokens[:-1] + self._ids(rest.lstrip())
        # Some templates end the last turn on another token than they end it on once it is past.
        is_replaced = tokens[-1] in self.encoder.endings(self.problem, self._declared_stop_ids)
        return (tokens[:-1] if is_replaced else tokens) + self._ids(rest)

    def _ids(self, text: str) -> list[int]:
        return self.encoder.tokenize(text, self.problem, plain=False) if text else []

    def _text_after(self, reply: Reply, text: str, messages: Messages) -> str | None:
        """What follows an earlier reply in the text; None unless both it and its context are shown as they were."""
        context = reply.context if text.startswith(reply.context) else reply.context.rstrip()
        if reply.index >= len(messages) or not text.startswith(context):
            return None
        for shown in self._shown_forms(reply, messages):
            if (rest := text_after(text[len(context) :], shown)) is not None:
                return rest
        return None

    def _shown_forms(self, reply: Reply, messages: Messages) -> Iterator[str]:
        """The texts by which a prompt may show an earlier reply; none if its message has been changed."""
        message = messages[reply.index]
        has_calls = message is reply.message and bool(message.get("tool_calls"))
        if not has_calls and message.get("content") != reply.content:
            return
        written = self._decoded(reply.tokens[reply.start :])
        if written.strip():
            yield written
        if not has_calls:
            yield reply.text
            return
        if self.encoder.is_plain(self.problem):
            yield with_calls_as_text([message])[0]["content"].removeprefix(reply.prefill)
        elif spelled := self._calls_as_spelled(reply, messages):
            yield spelled
            if not split_leading_marks(written)[0]:  # As the last turn, it may have been given empty reasoning.
                yield split_leading_marks(spelled)[1]

    def _calls_as_spelled(self, reply: Reply, messages: Messages) -> str | None:
        """A reply with calls in the template's own spelling, after its context and up to its end of turn."""
        messages = messages[: reply.index + 1]
        try:
            turn = self.encoder.turn_writer(self.problem, messages).turn(messages)
        except Unusable:
            return None
        spelled = text_after("".join(turn), reply.context)
        return spelled and self._decoded(self.ids_of(Turn(reply.context, spelled), reply.message))

    def _decoded(self, ids: list[int]) -> str:
        text: str = self.encoder.tokenizer.decode(self._without_stop(ids))
        return text

    def _without_stop(self, ids: list[int]) -> list[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids
