"""A dataset's rows as problems."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ..config import ConfigLike, load_config
from ..errors import InputError, suggest
from .jsonl import read_jsonl

_PROMPT_KEYS = ("prompt", "question", "problem", "query", "instruction", "input", "messages")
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
    source = data.path if source is None else source
    if source is None:
        raise InputError("There are no problems to train on. Set data.path to a JSONL file.")
    if isinstance(source, str | os.PathLike):
        name, rows = os.fspath(source), list(read_jsonl(source))
    else:
        name, rows = "The dataset", [(f"dataset[{index}]", row) for index, row in enumerate(source)]
    if not rows:
        raise InputError(f"{name} has no rows. Give it at least one problem.")
    if all(isinstance(row, Problem) for _, row in rows):
        return [replace(row, index=index) for index, (_, row) in enumerate(rows)]
    for where, row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f'{where}: a row must be an object such as {{"prompt": ...}}, not {row!r:.40}.')

    columns = list(dict.fromkeys(key for _, row in rows for key in row))
    prompt_key = _find_column(name, columns, "data.prompt_key", data.prompt_key, _PROMPT_KEYS)
    if prompt_key is None:
        if len(columns) != 1:
            raise InputError(f"{name}: cannot tell which of {columns} holds the prompts. Set data.prompt_key.")
        prompt_key = columns[0]
    # Only a reward that needs the answers can say that they are missing.
    answer_key = _find_column(name, columns, "data.answer_key", data.answer_key, _ANSWER_KEYS)
    blank = dict.fromkeys(columns)
    problems = [
        Problem(_prompt_of(row, prompt_key, where), row.get(answer_key), blank | dict(row), index, where)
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


def _find_column(name: str, columns: list[str], key: str, given: str | None, usual: Sequence[str]) -> str | None:
    if given is not None:
        if given not in columns:
            raise InputError(f"{name} has no column {given!r}, which {key} names. {suggest(given, columns)}")
        return given
    found = [column for column in columns if str(column).strip().lower() in usual]
    return found[0] if len(found) == 1 else None


def _prompt_of(row: Mapping[str, Any], key: str, where: str) -> Any:
    prompt = row.get(key)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if isinstance(prompt, list) and prompt:
        for message in prompt:
            if not _is_message(message):
                raise InputError(f"{where}: each message needs a `role` and text as `content`, unlike {message!r:.60}.")
        return prompt
    found = f"is {prompt!r:.40}" if key in row else "is missing"
    raise InputError(f"{where}: {key!r} {found}. A prompt is some text or a list of messages.")


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
