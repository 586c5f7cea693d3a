"""A dataset's rows as problems."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ..config import ConfigLike, load_config
from ..errors import InputError
from .rows import checked_messages, columns_of, find_column, read_rows

PROMPT_KEYS = ("prompt", "question", "problem", "query", "instruction", "input", "messages")
_ANSWER_KEYS = ("answer", "solution", "ground_truth", "final_answer", "target", "label")


@dataclass
class Problem:
    """One thing to attempt: a prompt, as a string or a message list, and the row that it came from."""

    prompt: str | list[dict[str, Any]]
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    index: int = 0
    """Its position in the dataset."""
    where: str = "a problem"
    """Its place in words, for messages."""
    draw: int | None = None
    """How many problems the run drew before it. With `index`, it names the group and seeds its samples."""


ProblemSource: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Problem]


def load_problems(cfg: ConfigLike, source: ProblemSource | None = None) -> list[Problem]:
    """Read and check the problems of a JSONL file or of a list of dicts; by default, of `data.path`."""
    data = load_config(cfg).data
    name, rows = read_rows(data.path if source is None else source)
    if all(isinstance(row, Problem) for _, row in rows):
        return [replace(row, index=index) for index, (_, row) in enumerate(rows)]
    columns = columns_of(rows)
    prompt_key = find_column(name, columns, "data.prompt_key", data.prompt_key, PROMPT_KEYS)
    if prompt_key is None:
        if len(columns) != 1:
            raise InputError(f"{name}: cannot tell which of {columns} holds the prompts. Set data.prompt_key.")
        prompt_key = columns[0]
    # Only a reward that needs the answers can say that they are missing.
    answer_key = find_column(name, columns, "data.answer_key", data.answer_key, _ANSWER_KEYS)
    blank = dict.fromkeys(columns)
    problems = [
        Problem(prompt_of(row, prompt_key, where), row.get(answer_key), blank | dict(row), index, where)
        for index, (where, row) in enumerate(rows)
    ]
    if data.prompt_key is None and str(prompt_key).strip().lower() == "messages":
        for each in problems:
            if isinstance(each.prompt, list) and each.prompt[-1]["role"] == "assistant":
                raise InputError(
                    f"{each.where}: the messages end on the assistant's reply, which would give the answer away. "
                    f"Remove that turn, or set data.prompt_key={prompt_key} to have the model continue it."
                )
    return problems


def prompt_of(row: Mapping[str, Any], key: str, where: str) -> Any:
    prompt = row.get(key)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if isinstance(prompt, list) and prompt:
        return checked_messages(prompt, where)
    found = f"is {prompt!r:.40}" if key in row else "is missing"
    raise InputError(f"{where}: {key!r} {found}. A prompt is some text or a list of messages.")
