"""A dataset's rows as problems."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ding_llm._core.log import logger
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.schema import DataConfig, WorkflowEntry
from ding_llm.errors import InputError

from .columns import (
    ANSWER_KEYS,
    CONVERSATION_KEYS,
    MESSAGE_KEYS,
    PROMPT_KEYS,
    SHAREGPT_KEYS,
    SYSTEM_KEYS,
    columns_of,
    find_column,
    matching,
    normal,
)
from .prompts import JoinedPrompt, prompt_of
from .readers.delimited import SemicolonRow
from .readers.sources import Part, Rows, read_rows

_LONE_PROMPTS = (*PROMPT_KEYS, "message", "conversation", "text", "task", "sentence", "word")
"""A file's only column holds prompts if it has such a name, or its plural."""


@dataclass(slots=True)
class Problem:
    """One thing to attempt: a prompt, as a string or a message list, and the row that it came from."""

    prompt: str | list[dict[str, Any]]
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    index: int = 0
    """Its position in its task set."""
    where: str = "a problem"
    """Its place in words, for messages."""
    draw: int | None = None
    """How many problems the run drew before it. With `index`, it names the group and seeds its samples."""
    taskset: int = 0
    system_prompt: str | None = None
    """Takes the place of `data.system_prompt`."""
    settings: dict[str, Any] | None = None
    """For this problem alone: `reward_fn`, `reward_fn_args`, `repeat_times`, `rollout_args`, or keys of a workflow."""
    decimal_comma: bool = False
    """Its file has `;` between cells, so a comma in a number may be the decimal mark."""


ProblemSource: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Problem] | range


def load_problems(cfg: ConfigLike, source: ProblemSource | None = None, part: Part | None = None) -> list[Problem]:
    """Read and check the problems of a file, folder, Hub id, `datasets.Dataset` or list; by default, `data.path`."""
    cfg = load_config(cfg)
    return to_problems(cfg.data, *configured_rows(cfg.data, source, part), needs_prompts=not may_lack_prompts(cfg))


def may_lack_prompts(cfg: Config, entry: WorkflowEntry | None = None) -> bool:
    return any(each and (each.env or each.workflow) for each in (cfg, entry)) or bool(cfg.data.workflow_key)


def configured_rows(data: DataConfig, source: ProblemSource | None, part: Part | None = None) -> tuple[str, Rows]:
    """`data.split` and `data.subset` count only for `data.path`."""
    if isinstance(source, range):
        if not source:
            raise InputError("The range of seeds is empty. Give at least one.")
        return "The seeds", [(f"seed {seed}", {"seed": seed}) for seed in source]
    if source is None:
        source, part = data.path, part or Part(data.split, data.subset)
    named = data.prompt_key, data.answer_key, data.chosen_key, data.rejected_key, *data.feature_keys
    return read_rows(source, part, named, data.encoding)


def to_problems(data: DataConfig, name: str, rows: Rows, needs_prompts: bool = True) -> list[Problem]:
    """Rows for an environment may lack a prompt, and so may any that have a `seed`."""
    if all(isinstance(row, Problem) for _, row in rows):
        return [replace(row, index=index) for index, (_, row) in enumerate(rows)]
    columns = columns_of(rows)
    usual = PROMPT_KEYS + MESSAGE_KEYS if matching(columns, PROMPT_KEYS + MESSAGE_KEYS) else SHAREGPT_KEYS
    prompt_key = find_column(name, columns, "data.prompt_key", data.prompt_key, usual)
    if joined := JoinedPrompt.find(columns, data, data.prompt_key):
        prompt_key = joined.column
    find_column(name, columns, "data.workflow_key", data.workflow_key)
    needs_prompts &= prompt_key is not None or "seed" not in columns
    if prompt_key is None and (needs_prompts or matching(columns, PROMPT_KEYS + CONVERSATION_KEYS)):
        # A long "name" is more likely the first row of a file without a header.
        if len(columns) != 1 or not re.fullmatch(r"[^\W\d]\w{0,11}", str(columns[0])):
            raise InputError(f"{name}: cannot tell which of {columns!s:.200} holds the prompts. Set data.prompt_key.")
        prompt_key = columns[0]
        if normal(prompt_key).removesuffix("s") not in _LONE_PROMPTS or matching(columns, [normal(data.answer_key)]):
            raise InputError(
                f"{name} has no prompts, only the column {prompt_key!r}. Add a column `prompt`, "
                f"or set data.prompt_key={prompt_key} if these are the prompts."
            )
    # Only a reward that needs the answers can say that they are missing.
    answer_key, inner_key = _answer_column(name, columns, data.answer_key)
    if joined and joined.is_alpaca and not matching(columns, ANSWER_KEYS) and not answer_key:
        answer_key = find_column(name, columns, "data.answer_key", None, ("output", "response"))
    system_key = find_column(name, columns, "data.system_prompt_key", data.system_prompt_key, SYSTEM_KEYS)
    guessed_conversation = data.prompt_key is None and matching([prompt_key or ""], CONVERSATION_KEYS)
    blank, problems = dict.fromkeys(columns), []
    for index, (where, row) in enumerate(rows):
        prompt: Any = ""
        if prompt_key and (needs_prompts or row.get(prompt_key)):
            prompt = joined.prompt(row, where) if joined else prompt_of(row, prompt_key, where)
        answer = row.get(answer_key)
        if inner_key:
            answer = answer.get(inner_key) if isinstance(answer, Mapping) else None
        if guessed_conversation and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise InputError(
                f"{where}: the messages end on the assistant's reply, which would give the answer away. "
                f"Remove that turn, or set data.prompt_key={prompt_key} to have the model continue it."
            )
        whole = row if type(row) is dict and len(row) == len(blank) else blank | dict(row)
        system, decimal_comma = system_of(row, system_key, where), isinstance(row, SemicolonRow)
        problems.append(Problem(prompt, answer, whole, index, where, system_prompt=system, decimal_comma=decimal_comma))
    if bare := [each for each in problems if not each.prompt and seed_of(each.row, each.where) is None]:
        logger.warning(
            "%s: %d of %d rows have neither a prompt nor a seed, so they matter only if the environment or workflow "
            "reads their columns. If one of %.200s holds the prompts, set data.prompt_key.",
            *(name, len(bare), len(problems), columns),
        )
    return problems


def _answer_column(name: str, columns: list[str], given: str | None) -> tuple[str | None, str | None]:
    """The column, and the key within it if it holds objects, as verl's does."""
    if given is None and "reward_model" in columns:
        return "reward_model", "ground_truth"
    outer, _, inner = (given or "").partition(".")
    if inner and given not in columns and outer in columns:
        return outer, inner
    return find_column(name, columns, "data.answer_key", given, ANSWER_KEYS), None


def seed_of(row: Mapping[str, Any], where: str) -> int | None:
    """The row's reset seed, which a CSV file holds as text."""
    given = row.get("seed")
    if given is None or not (text := str(given).strip()):
        return None
    if not re.fullmatch(r"\d{1,100}(\.0)?", text):
        raise InputError(f"{where}: the seed is {given!r:.40}. Give a whole number from 0 up.")
    return int(text.removesuffix(".0"))


def system_of(row: Mapping[str, Any], key: str | None, where: str) -> str | None:
    system = row.get(key) if key else None
    if system is not None and not isinstance(system, str):
        raise InputError(f"{where}: {key!r} is {system!r:.40}. A system prompt is text.")
    return system or None
