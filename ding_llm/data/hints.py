"""Puts a hint into the prompt of a sampled sequence, for a teacher. The sampled tokens stay as they are."""

import re
from collections.abc import Sequence
from dataclasses import replace
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from ding_llm.errors import InputError, suggest

from .chat.control_tokens import continuing_ids, escaped, leading_ids
from .chat.encoder import PromptEncoder
from .chat.template import Messages
from .experience import Experience
from .images import ImageSpan
from .problems import Problem

_KEY = "algorithm.teacher_hint"
_NO_COLUMNS = (
    "They have none, as those of a rollouts.jsonl. Sample anew, or read the rollouts from a buffer's database."
)
_SEPARATOR = "\n\n"
_PROBED_TEXT = "probed_text"


class HintTemplate:
    """A column's name, or a text with `{column}`s. A column's value is only ever text: it is not read as a template."""

    def __init__(self, template: str) -> None:
        if not re.search(r"[\s{}]", template):
            template = f"{{{template}}}"
        advice = "Write {column} for a column, and {{ or }} for a brace."
        try:
            pieces = list(Formatter().parse(template))
        except ValueError as error:
            raise InputError(f"{_KEY} is no template: {error}. {advice}") from None
        if any(column == "" or spec or conversion for _, column, spec, conversion in pieces):
            raise InputError(f"{_KEY} has braces that hold no plain name. {advice}")
        self._pieces = [(text, column) for text, column, _, _ in pieces]

    def __call__(self, problem: Problem) -> str | None:
        """The problem's hint, or None if a column of it is missing or blank."""
        columns = _columns(problem)
        hint = ""
        for text, column in self._pieces:
            hint += text
            if column is not None:
                value = columns.get(column)
                if _is_blank(value):
                    return None
                if isinstance(value, list | dict | bytes):
                    raise InputError(f"{problem.where}: {column!r} is a {type(value).__name__}, but {_KEY} needs text.")
                hint += str(value)
        return hint

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse a column that none of the problems has."""
        known = list({name: None for problem in problems for name in _columns(problem)})
        for _, column in self._pieces:
            if problems and column is not None and column not in known:
                advice = suggest(column, known) if known else _NO_COLUMNS
                raise InputError(f"The problems have no column {column!r}, which {_KEY} names. {advice}")


def _columns(problem: Problem) -> dict[str, Any]:
    """The row. Unless it has such a column, `answer` is the problem's answer."""
    return problem.row if problem.answer is None else {"answer": problem.answer} | problem.row


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, float) and np.isnan(value)) or not str(value).strip()


class _Edit(NamedTuple):
    """The ids that take the place of a prompt's tokens from `start` to `stop`."""

    start: int
    stop: int
    ids: list[int]


class HintWriter:
    """Adds one problem's hint to the last user message of its prompt, or else of what precedes a row's first action.

    A prompt without a chat template has no messages, and gets the hint in front.
    """

    def __init__(self, encoder: PromptEncoder, problem: Problem, hint: str) -> None:
        self._encoder = encoder
        self._problem = problem
        self._hint = hint
        self._edits: dict[bytes, _Edit] = {}

    def hinted(self, row: Experience) -> Experience:
        """The sequence as the teacher reads it, up to its last action. It has the row's actions, in their order."""
        actions = np.flatnonzero(row.action_mask)
        prompt = row.tokens[: actions[0]]
        key = prompt.tobytes()
        if key not in self._edits:  # A group has one prompt.
            self._edits[key] = self._edit(prompt.tolist())
        start, stop, ids = self._edits[key]
        end = actions[-1] + 1

        def edited(values: np.ndarray, inserted: Any) -> np.ndarray:
            return np.concatenate([values[:start], inserted, values[stop:end]])

        blanks = np.zeros(len(ids), int)
        shift = len(ids) - (stop - start)
        images = [
            span if span.start < start else ImageSpan(span.image, span.start + shift, span.stop + shift)
            for span in row.images
            if span.start < end
        ]
        result = Experience(edited(row.tokens, ids), edited(row.action_mask, blanks), images=images)
        result.temperature = row.temperature
        if row.kept_counts is not None and row.kept_ids is not None:
            result.kept_counts = edited(row.kept_counts * row.action_mask, blanks)
            result.kept_ids = row.kept_ids[np.repeat(row.action_mask, row.kept_counts)]
        return result

    def _edit(self, prompt: list[int]) -> _Edit:
        tokenizer = self._encoder.tokenizer
        if self._encoder.is_plain(self._problem):
            lead = leading_ids(tokenizer, self._hint)
            start = len(lead) if prompt[: len(lead)] == lead else 0
            return _Edit(start, start, continuing_ids(tokenizer, escaped(tokenizer, self._hint + _SEPARATOR)))
        if messages := self._hinted_messages():
            own = self._encoder.encode(self._problem)
            if prompt[: len(own)] == own:
                return _difference(own, self._encoder.encode(replace(self._problem, prompt=messages)))
        # An environment, an agent or the template has made this prompt, and only its tokens are known.
        start = self._end_of_last_message(prompt)
        return _Edit(start, start, continuing_ids(tokenizer, escaped(tokenizer, _SEPARATOR + self._hint)))

    def _hinted_messages(self) -> Messages | None:
        """The problem's own prompt with the hint, if it has a user message."""
        prompt = self._problem.prompt
        messages: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not prompt or not users:
            return None
        content = messages[users[-1]]["content"]
        added = _SEPARATOR + self._hint
        hinted = [*content, {"type": "text", "text": added}] if isinstance(content, list) else content + added
        messages[users[-1]] = messages[users[-1]] | {"content": hinted}
        return messages

    def _end_of_last_message(self, prompt: list[int]) -> int:
        """The last place where the template closes a user's message and opens a reply."""
        text = self._encoder.prompt_text([{"role": "user", "content": _PROBED_TEXT}], self._problem)
        closing = continuing_ids(self._encoder.tokenizer, text.rpartition(_PROBED_TEXT)[2])
        for start in reversed(range(len(prompt) - len(closing) + 1)):
            if prompt[start : start + len(closing)] == closing:
                return start
        raise InputError(
            f"{self._problem.where}: the prompt has no user message that this chat template closes, so the hint has no "
            f"place. Open the episode with one, or unset {_KEY}."
        )


def _difference(old: list[int], new: list[int]) -> _Edit:
    """What lies between the beginning and the end that two sequences share."""
    start = _shared_length(old, new)
    tail = _shared_length(old[start:][::-1], new[start:][::-1])
    return _Edit(start, len(old) - tail, new[start : len(new) - tail])


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
