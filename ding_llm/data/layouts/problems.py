"""Finds the prompt and the answer in the rows of a dataset for RL."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config.schema import DataConfig
from ding_llm.data.chat.messages import checked_messages
from ding_llm.data.columns import (
    ANSWER_KEYS,
    CONVERSATION_KEYS,
    MESSAGE_KEYS,
    NO_IMAGES,
    PROMPT_KEYS,
    SHAREGPT_KEYS,
    SYSTEM_KEYS,
    columns_of,
    find_column,
    matching,
    normal,
)
from ding_llm.data.problems import Problem, seed_of
from ding_llm.data.readers import Rows
from ding_llm.data.readers.delimited import SemicolonRow
from ding_llm.errors import InputError

from .images import RowImages
from .prompts import JoinedPrompt, prompt_of, system_prompt_of

_LONE_PROMPTS = (*PROMPT_KEYS, "message", "conversation", "text", "task", "sentence", "word")
"""A file's only column holds prompts if it has such a name, or its plural."""


def read_problems(data: DataConfig, name: str, rows: Rows, needs_prompts: bool = True) -> list[Problem]:
    """One problem for each row. Rows may lack a prompt unless `needs_prompts`, or if they have a `seed` instead."""
    if all(isinstance(row, Problem) for _, row in rows):
        return _given_problems(data, name, [row for _, row in rows], needs_prompts)
    columns = columns_of(rows)
    images = RowImages(data, name, columns, are_played=not needs_prompts)
    joined = JoinedPrompt.find(columns, data, data.prompt_key)
    prompt_key = _prompt_column(name, columns, data.prompt_key, joined)
    find_column(name, columns, "data.workflow_key", data.workflow_key)  # Refuses a key that names no column.
    if prompt_key is None:
        if "seed" in columns:
            needs_prompts = False
        if needs_prompts or matching(columns, PROMPT_KEYS + CONVERSATION_KEYS):
            prompt_key = _lone_prompt_column(name, columns, data.answer_key)
    answer_key, inner_key = _answer_column(name, columns, data.answer_key, joined)
    system_key = find_column(name, columns, "data.system_prompt_key", data.system_prompt_key, SYSTEM_KEYS)
    guessed_conversation = data.prompt_key is None and normal(prompt_key) in CONVERSATION_KEYS

    blank_row = dict.fromkeys(columns)
    problems = []
    for index, (where, row) in enumerate(rows):
        prompt: Any = ""
        if prompt_key and (needs_prompts or row.get(prompt_key)):
            prompt = joined.prompt(row, where) if joined else prompt_of(row, prompt_key, where)
        if guessed_conversation and isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            raise InputError(
                f"{where}: the messages end on the assistant's reply, which would give the answer away. "
                f"Remove that turn, or set data.prompt_key={prompt_key} to have the model continue it."
            )
        answer = row.get(answer_key)
        if inner_key:
            answer = answer.get(inner_key) if isinstance(answer, Mapping) else None
        full_row = row if type(row) is dict and len(row) == len(blank_row) else blank_row | dict(row)
        system = system_prompt_of(row, system_key, where)
        decimal_comma = isinstance(row, SemicolonRow)
        problem = Problem(prompt, answer, full_row, index, where, system_prompt=system, decimal_comma=decimal_comma)
        images.place(problem)
        problems.append(problem)

    bare = sum(not problem.prompt and seed_of(problem.row, problem.where) is None for problem in problems)
    if bare:
        logger.warning(
            "%s: %d of %d rows have neither a prompt nor a seed, so they matter only if the environment or workflow "
            "reads their columns. If one of %.200s holds the prompts, set data.prompt_key.",
            *(name, bare, len(problems), columns),
        )
    return problems


def _given_problems(data: DataConfig, name: str, given: list[Problem], needs_prompts: bool) -> list[Problem]:
    columns = list({column: None for problem in given for column in problem.row})
    if data.image_key and not matching(columns, [normal(data.image_key)]):  # They need not have their rows.
        data = data.model_copy(update={"image_key": NO_IMAGES})
    images = RowImages(data, name, columns, are_played=not needs_prompts)
    problems = [replace(problem, index=index) for index, problem in enumerate(given)]
    for problem in problems:
        if isinstance(problem.prompt, list):
            problem.prompt = checked_messages(problem.prompt, problem.where, open_places=True)
        images.place(problem)
    return problems


def _prompt_column(name: str, columns: list[str], given: str | None, joined: JoinedPrompt | None) -> str | None:
    usual = PROMPT_KEYS + MESSAGE_KEYS if matching(columns, PROMPT_KEYS + MESSAGE_KEYS) else SHAREGPT_KEYS
    found = find_column(name, columns, "data.prompt_key", given, usual)
    return joined.column if joined else found


def _lone_prompt_column(name: str, columns: list[str], answer_key: str | None) -> str:
    """The dataset's only column, if its name says that it holds prompts. Anything else is an error."""
    # A long "name" is more likely the first row of a file without a header.
    if len(columns) != 1 or not re.fullmatch(r"[^\W\d]\w{0,11}", str(columns[0])):
        raise InputError(f"{name}: cannot tell which of {columns!s:.200} holds the prompts. Set data.prompt_key.")
    column = columns[0]
    if normal(column).removesuffix("s") not in _LONE_PROMPTS or normal(column) == normal(answer_key):
        raise InputError(
            f"{name} has no prompts, only the column {column!r}. Add a column `prompt`, "
            f"or set data.prompt_key={column} if these are the prompts."
        )
    return column


def _answer_column(
    name: str, columns: list[str], given: str | None, joined: JoinedPrompt | None
) -> tuple[str | None, str | None]:
    """The column of the answers, and the key within it if it holds objects, as verl's does.

    To have none is no error here: only a reward that needs the answers can say that they are missing.
    """
    if given is None and "reward_model" in columns:
        return "reward_model", "ground_truth"
    outer, _, inner = (given or "").partition(".")
    if inner and given not in columns and outer in columns:
        return outer, inner
    column = find_column(name, columns, "data.answer_key", given, ANSWER_KEYS)
    if not column and joined and joined.is_alpaca and not matching(columns, ANSWER_KEYS):
        column = find_column(name, columns, "data.answer_key", None, ("output", "response"))
    return column, None
