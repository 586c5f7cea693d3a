"""A budget for a reply's reasoning, and the model's own marks by which that opens and closes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ding_llm.data.chat.reasoning import marks_in, with_think_tags
from ding_llm.errors import InputError

from .stop_strings import StopStrings

_REASONING, _ANSWER = "Some reasoning", "An answer"
# The fields in which templates look for a message's reasoning.
_FIELDS = ("reasoning_content", "reasoning", "thinking")


class ReasoningMarks:
    """How a model opens and closes its reasoning, as its chat template or its added tokens show."""

    def __init__(self, tokenizer: Any) -> None:
        marks = _rendered_marks(tokenizer) or _named_marks(tokenizer)
        if marks is None:
            raise InputError(
                "rollout.thinking_tokens cannot close this model's reasoning, as neither its chat template nor its "
                "tokens have marks such as <think> and </think>. Unset it, or use a reasoning model."
            )
        self._tokenizer = tokenizer
        self._opener, self._closer, closing = marks
        self.openings = StopStrings(tokenizer, [self._opener])
        # After the opener, so that no tokenizer takes the closing for the start of a text.
        opener_ids = tokenizer.encode(self._opener, add_special_tokens=False)
        ids = tokenizer.encode(self._opener + closing, add_special_tokens=False)
        if ids[: len(opener_ids)] == opener_ids:
            self._closing_ids: list[int] = ids[len(opener_ids) :]
        else:
            self._closing_ids = tokenizer.encode(closing, add_special_tokens=False)

    def is_open(self, reply: Sequence[int], opened_by_prompt: bool) -> bool:
        _, opener, reasoning = self._tokenizer.decode(list(reply)).rpartition(self._opener)
        return bool(opener or opened_by_prompt) and with_think_tags(self._closer) not in with_think_tags(reasoning)

    def closing(self, reply: Sequence[int]) -> list[int]:
        """The tokens that close the reasoning, without those with which the reply has begun to."""
        ids = self._closing_ids
        begun = max(count for count in range(len(ids)) if not count or list(reply[-count:]) == ids[:count])
        return ids[begun:]


@dataclass(frozen=True)
class ThinkingBudget:
    """Once a reply has this many `tokens`, its reasoning is closed, and so is any that it opens later."""

    tokens: int
    marks: ReasoningMarks
    opened_by_prompt: bool = False

    def end(self, reply: Sequence[int], checked: int = 0) -> int | None:
        """The length at which the reply has to be closed, or None. The first `checked` tokens have passed."""
        if len(reply) < self.tokens:
            return None
        is_new = checked < self.tokens or not checked
        if is_new and self.marks.is_open(reply[: self.tokens], self.opened_by_prompt):
            return self.tokens
        return self.marks.openings.end(reply, max(checked, self.tokens))


def _rendered_marks(tokenizer: Any) -> tuple[str, str, str] | None:
    """The opening and the closing mark around a message's reasoning, and all that stands before its answer."""
    reply = {"role": "assistant", "content": _ANSWER, **dict.fromkeys(_FIELDS, _REASONING)}
    try:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": "A question"}, reply], tokenize=False, enable_thinking=True
        )
    except Exception:  # There is no template, or it refuses these fields.
        return None
    before, _, after = text.partition(_REASONING)
    closing, answer, _ = after.partition(_ANSWER)
    openers, closers = marks_in(before)[0], marks_in(closing)[1]
    return (openers[-1].strip(), closers[0].strip(), closing) if answer and openers and closers else None


def _named_marks(tokenizer: Any) -> tuple[str, str, str] | None:
    """The same, from the first marks in the template's source or among the added tokens."""
    source = re.sub("[\"'`]", " ", str(tokenizer.chat_template or ""))
    openers, closers = marks_in(" ".join([source, *tokenizer.get_added_vocab()]))
    return (openers[0].strip(), closers[0].strip(), closers[0].strip()) if openers and closers else None
