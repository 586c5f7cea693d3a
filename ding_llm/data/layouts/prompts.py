"""Finds the prompt and the system prompt in a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ding_llm.config.schema import DataConfig
from ding_llm.data.chat.messages import checked_messages, text_of
from ding_llm.data.columns import MESSAGE_KEYS, PROMPT_KEYS, matching, normal
from ding_llm.errors import InputError

_ROLES = ("user", "assistant")
_CONTEXT_KEYS = ("context", "contexts", "passage", "paragraph", "article", "story", "body")


@dataclass(frozen=True)
class JoinedPrompt:
    """The columns of a prompt in parts: Alpaca's instruction and then its input, or a passage and then a question."""

    column: str
    inputs: list[str]
    history: str | None = None

    @property
    def is_alpaca(self) -> bool:
        return normal(self.column) == "instruction"

    @classmethod
    def find(cls, columns: Sequence[str], data: DataConfig, prompt_key: str | None) -> "JoinedPrompt | None":
        """The parts among the columns, or None if one column holds the whole prompt.

        A column that the config names for another use is no part.
        """
        taken = {
            normal(key) for key in (data.answer_key, data.system_prompt_key, data.chosen_key, data.rejected_key) if key
        }
        free = [column for column in columns if normal(column) not in taken]
        named = [prompt_key] if prompt_key else matching(free, PROMPT_KEYS + MESSAGE_KEYS)
        contexts = () if prompt_key else _CONTEXT_KEYS
        instructions = matching(free, ("instruction",))
        if len(instructions) == 1 and {normal(column) for column in named} <= {"instruction", "input"}:
            history = next(iter(matching(free, ("history",))), None)
            return cls(instructions[0], matching(free, ("input", "context", *contexts)), history)
        passages = matching(free, contexts)
        if len(named) == 1 and matching(named, PROMPT_KEYS) and passages:
            return cls(named[0], passages)
        return None

    def prompt(self, row: Mapping[str, Any], where: str) -> Any:
        inputs = {column: row[column] for column in self.inputs if not _is_blank(row.get(column))}
        return self._instruction(row, inputs, where) if self.is_alpaca else self._question(row, inputs, where)

    def _question(self, row: Mapping[str, Any], passages: dict[str, Any], where: str) -> Any:
        """The question, after those of the passages that it does not hold already."""
        question = prompt_of(row, self.column, where)
        asked = question if isinstance(question, str) else "\n".join(text_of(turn.get("content")) for turn in question)
        missing = {column: part for column, part in passages.items() if not (isinstance(part, str) and part in asked)}
        for column, part in missing.items():
            # A column called `prompt` may well be whole, with a context that is meant for the reward.
            if normal(self.column) == "prompt" or not isinstance(question, str) or not isinstance(part, str):
                raise InputError(
                    f"{where}: cannot tell whether or how {column!r} belongs in the prompt. Write it into "
                    f"{self.column!r}, or set data.prompt_key={self.column} to leave it out."
                )
        return "\n\n".join([*missing.values(), question]) if missing else question

    def _instruction(self, row: Mapping[str, Any], inputs: dict[str, Any], where: str) -> Any:
        """The instruction and then its inputs, after the turns of any history."""
        if inputs:
            parts = inputs if _is_blank(row.get(self.column)) else {self.column: row[self.column]} | inputs
            for column, part in parts.items():
                if not isinstance(part, str | int | float):
                    raise InputError(f"{where}: {column!r} is {part!r:.40}. As a part of the prompt, it must be text.")
            prompt = "\n\n".join(map(str, parts.values()))
        else:
            prompt = prompt_of(row, self.column, where)
        history = row.get(self.history) if self.history else None
        if _is_blank(history) or history in ([], "[]"):
            return prompt
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(
                f"{where}: {self.history!r} must be a list of [prompt, reply] pairs. Correct or rename it."
            )
        turns = [{"role": role, "content": text} for pair in history for role, text in zip(_ROLES, pair, strict=True)]
        return checked_messages([*turns, {"role": "user", "content": prompt}], where, open_places=True)


def prompt_of(row: Mapping[str, Any], key: str, where: str) -> Any:
    prompt = row.get(key)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if isinstance(prompt, list) and prompt:
        return checked_messages(prompt, where, open_places=True)
    found = f"is {prompt!r:.40}" if key in row else "is missing"
    raise InputError(f"{where}: {key!r} {found}. A prompt is some text or a list of messages.")


def system_prompt_of(row: Mapping[str, Any], key: str | None, where: str) -> str | None:
    system = row.get(key) if key else None
    if system is not None and not isinstance(system, str):
        raise InputError(f"{where}: {key!r} is {system!r:.40}. A system prompt is text.")
    return system or None


def _is_blank(value: Any) -> bool:
    is_nan = value != value
    return value is None or is_nan or (isinstance(value, str) and not value.strip())
