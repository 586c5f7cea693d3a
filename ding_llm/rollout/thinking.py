"""A budget for a reply's reasoning, and the model's own marks by which that opens and closes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ding_llm.data.chat.reasoning import closing_of, marks_in, with_think_tags
from ding_llm.data.chat.template import ChatTemplate
from ding_llm.data.chat.template_probe import ReasoningForm, probe_of
from ding_llm.errors import InputError

from .stop_strings import StopStrings


class ReasoningMarks:
    """How a model opens and closes its reasoning, as its chat template or its added tokens show."""

    def __init__(self, tokenizer: Any) -> None:
        form = _reasoning_form(tokenizer)
        if form is None:
            raise InputError(
                "rollout.thinking_tokens cannot close this model's reasoning, as neither its chat template nor its "
                "tokens have marks such as <think> and </think>. Unset it, or use a reasoning model."
            )
        self._tokenizer = tokenizer
        self._opener, self._closer = form.opening.strip(), form.closing.strip()
        self.openings = StopStrings(tokenizer, [self._opener])
        # After the opener, so that no tokenizer takes the closing for the start of a text.
        opener_ids = tokenizer.encode(self._opener, add_special_tokens=False)
        ids = tokenizer.encode(self._opener + form.closing, add_special_tokens=False)
        if ids[: len(opener_ids)] == opener_ids:
            self._closing_ids: list[int] = ids[len(opener_ids) :]
        else:
            self._closing_ids = tokenizer.encode(form.closing, add_special_tokens=False)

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


def _reasoning_form(tokenizer: Any) -> ReasoningForm | None:
    """The chat template's, or else the first opening mark among the added tokens that has its closing there too."""
    if tokenizer.chat_template and (form := probe_of(ChatTemplate.of(tokenizer)).reasoning):
        return form
    openers, closers = marks_in(" ".join(tokenizer.get_added_vocab()))
    openers.append("<|channel>thought")  # Gemma 4's is a token and a word.
    return next((ReasoningForm(mark, closing_of(mark)) for mark in openers if closing_of(mark) in closers), None)
