"""Finds the prompt in a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ding_llm.config.schema import DataConfig
from ding_llm.errors import InputError

from .columns import MESSAGE_KEYS, PROMPT_KEYS, checked_messages, matching, normal

_ROLES = ("user", "assistant")


@dataclass(frozen=True)
class Alpaca:
    """The columns of a prompt that is an instruction, and what it works on: Alpaca's `input`, or Dolly's `context`."""

    instruction: str
    inputs: list[str]
    history: str | None

    @classmethod
    def find(cls, columns: Sequence[str], data: DataConfig, prompt_key: str | None) -> "Alpaca | None":
        """None if another column holds the prompts. A column that the config names for another use is no part."""
        taken = {
            normal(key) for key in (data.answer_key, data.system_prompt_key, data.chosen_key, data.rejected_key) if key
        }
        free = [column for column in columns if normal(column) not in taken]
        named = [prompt_key] if prompt_key else matching(free, PROMPT_KEYS + MESSAGE_KEYS)
        instructions = matching(free, ("instruction",))
        if len(instructions) != 1 or not {normal(column) for column in named} <= {"instruction", "input"}:
            return None
        history = matching(free, ("history",))
        return cls(instructions[0], matching(free, ("input", "context")), history[0] if history else None)

    def prompt(self, row: Mapping[str, Any], where: str) -> Any:
        inputs = {column: row[column] for column in self.inputs if not _is_blank(row.get(column))}
        if inputs:
            parts = (
                inputs if _is_blank(row.get(self.instruction)) else {self.instruction: row[self.instruction]} | inputs
            )
            for column, part in parts.items():
                if not isinstance(part, str | int | float):
                    raise InputError(f"{where}: {column!r} is {part!r:.40}. As a part of the prompt, it must be text.")
            prompt = "\n\n".join(map(str, parts.values()))
        else:
            prompt = prompt_of(row, self.instruction, where)
        history = row.get(self.history) if self.history else None
        if _is_blank(history) or history in ([], "[]"):
            return prompt
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(
                f"{where}: {self.history!r} must be a list of [prompt, reply] pairs. Correct or rename it."
            )
        turns = [{"role": role, "content": text} for pair in history for role, text in zip(_ROLES, pair, strict=True)]
        return checked_messages([*turns, {"role": "user", "content": prompt}], where)


def prompt_of(row: Mapping[str, Any], key: str, where: str) -> Any:
    prompt = row.get(key)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if isinstance(prompt, list) and prompt:
        return checked_messages(prompt, where)
    found = f"is {prompt!r:.40}" if key in row else "is missing"
    raise InputError(f"{where}: {key!r} {found}. A prompt is some text or a list of messages.")


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())
