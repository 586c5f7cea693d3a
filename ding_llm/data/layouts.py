"""Finds the prompt and the replies in the rows of a supervised or preference dataset."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ding_llm.config.schema import DataConfig
from ding_llm.errors import InputError

from .columns import (
    CONVERSATION_KEYS,
    MESSAGE_KEYS,
    PROMPT_KEYS,
    REPLY_KEYS,
    SHAREGPT_KEYS,
    SYSTEM_KEYS,
    checked_messages,
    columns_of,
    find_column,
    matching,
)
from .problems import Problem, system_of
from .prompts import JoinedPrompt, prompt_of
from .readers.sources import Rows

Turns: TypeAlias = str | list[dict[str, Any]]


@dataclass
class Sample:
    """A prompt, which may be empty, and what is to be learned after it: one reply, or a chosen and a rejected one."""

    problem: Problem
    replies: list[Turns]
    plain: bool = False
    """The text is already formatted, and gets no chat template."""

    def messages(self, reply: Turns) -> list[dict[str, Any]]:
        """The prompt and one of the replies as a conversation."""
        parts = (("user", self.problem.prompt), ("assistant", reply))
        return [
            each
            for role, part in parts
            for each in ([{"role": role, "content": part}] if isinstance(part, str) else part)
        ]


def read_examples(data: DataConfig, name: str, rows: Rows, keys_bind: bool = True) -> list[Sample]:
    """Unless `keys_bind`, the config's column names are for another file, and count only where no guess works."""
    columns = columns_of(rows)
    named_prompt, named_reply = data.prompt_key, data.answer_key
    if not keys_bind:
        named_prompt = named_prompt if named_prompt in columns else None
        data = data if data.system_prompt_key in columns else data.model_copy(update={"system_prompt_key": None})
        guessable = len(matching(columns, REPLY_KEYS)) == 1 or matching(columns, CONVERSATION_KEYS)
        named_reply = named_reply if named_reply in columns and not guessable else None
    joined = JoinedPrompt.find(columns, data, named_prompt)
    prompt_key = _prompt_column(name, columns, named_prompt, joined)
    reply_key = find_column(name, columns, "data.answer_key", named_reply, REPLY_KEYS)
    conversation_key, text_key = _first(columns, MESSAGE_KEYS), _first(columns, ("text",))
    if not (reply_key and matching(columns, PROMPT_KEYS)):
        conversation_key = conversation_key or _first(columns, SHAREGPT_KEYS)
    if named_prompt and not (reply_key or conversation_key or text_key):  # It may hold whole conversations.
        opening = _turns(rows[0][1], prompt_key, rows[0][0])
        conversation_key = prompt_key if isinstance(opening, list) and opening[-1]["role"] == "assistant" else None
    if not (prompt_key and reply_key) and not conversation_key and (not text_key or matching(columns, REPLY_KEYS)):
        pairs = " For pairs, set algorithm.name=dpo." if matching(columns, ("chosen",)) else ""
        raise InputError(
            f"{name}: cannot tell what to train on in {columns}. Give it `messages`, `text`, or a prompt and a reply, "
            f"whose columns data.prompt_key and data.answer_key can name.{pairs}"
        )
    system_key = find_column(name, columns, "data.system_prompt_key", data.system_prompt_key, SYSTEM_KEYS)
    samples = []
    for index, (where, row) in enumerate(rows):
        if str(row.get("label")).lower() == "false":
            raise InputError(f"{where}: `label` is false, so this is no reply to imitate. Remove such rows.")
        prompt: Turns
        reply: Turns
        whole = _turns(row, conversation_key, where) if conversation_key and row.get(conversation_key) else None
        if isinstance(whole, list) and whole[-1]["role"] == "assistant" and not named_reply:
            prompt, reply = [], whole
        elif prompt_key and reply_key:
            prompt, reply = _prompt(row, prompt_key, where, joined), _turns(row, reply_key, where)
        elif conversation_key:
            prompt, reply = [], _messages(row, conversation_key, where)
        else:
            prompt, reply = [], _turns(row, text_key, where)
        samples.append(
            Sample(
                Problem(prompt, None, dict(row), index, where, system_prompt=system_of(row, system_key, where)),
                [reply],
                not prompt and isinstance(reply, str),
            )
        )
    return samples


def read_pairs(data: DataConfig, name: str, rows: Rows) -> list[Sample]:
    columns = columns_of(rows)
    keys = [
        find_column(name, columns, f"data.{side}_key", given) or _first(columns, (side,))
        for side, given in (("chosen", data.chosen_key), ("rejected", data.rejected_key))
    ]
    if None in keys:
        raise InputError(
            f"{name} needs the columns `chosen` and `rejected`, but has {columns}. "
            "Rename them, or set data.chosen_key and data.rejected_key."
        )
    if keys[0] == keys[1]:
        raise InputError(f"Both replies of a pair would be {keys[0]!r}. Change data.chosen_key or data.rejected_key.")
    joined = JoinedPrompt.find(columns, data, data.prompt_key)
    prompt_key = _prompt_column(name, columns, data.prompt_key, joined)
    if prompt_key is None and matching(columns, PROMPT_KEYS):
        raise InputError(f"{name}: cannot tell which of {columns} holds the prompts. Set data.prompt_key.")
    system_key = find_column(name, columns, "data.system_prompt_key", data.system_prompt_key, SYSTEM_KEYS)
    samples = []
    for index, (where, row) in enumerate(rows):
        replies: list[Any] = [_turns(row, key, where) for key in keys]
        conversations = all(isinstance(each, list) and each[0]["role"] != "assistant" for each in replies)
        implicit = conversations or prompt_key is None
        if conversations or not prompt_key:
            prompt = _shared_opening(replies, where)
        else:
            prompt = _prompt(row, prompt_key, where, joined)
        replies = [each[len(prompt) :] for each in replies] if implicit else replies
        samples.append(
            Sample(
                Problem(prompt, None, dict(row), index, where, system_prompt=system_of(row, system_key, where)),
                replies,
                implicit and not conversations,
            )
        )
    return samples


def _prompt_column(name: str, columns: list[str], given: str | None, joined: JoinedPrompt | None) -> str | None:
    found = find_column(name, columns, "data.prompt_key", given, PROMPT_KEYS)
    return joined.column if joined else found or _first(columns, MESSAGE_KEYS) or _first(columns, SHAREGPT_KEYS)


def _first(columns: list[str], usual: tuple[str, ...]) -> str | None:
    return next(iter(matching(columns, usual)), None)


def _prompt(row: Mapping[str, Any], key: str, where: str, joined: JoinedPrompt | None) -> Any:
    if joined:
        return joined.prompt(row, where)
    return _messages(row, key, where) if matching([key], CONVERSATION_KEYS) else prompt_of(row, key, where)


def _messages(row: Mapping[str, Any], key: str, where: str) -> Turns:
    if isinstance(turns := _turns(row, key, where), str):
        raise InputError(f"{where}: {key!r} must be a list of messages, or one as JSON, not {turns!r:.40}.")
    return turns


def _turns(row: Mapping[str, Any], key: Any, where: str) -> Turns:
    value = row.get(key)
    if isinstance(value, str) and matching([key], CONVERSATION_KEYS):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return str(value)
    if isinstance(value, str | int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if value and isinstance(value, list | Mapping):
        return checked_messages(value if isinstance(value, list) else [value], where)
    found = f"is {value!r:.40}" if key in row else "is missing"
    raise InputError(f"{where}: {key!r} {found}. Give it text or a list of messages.")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    size = min(len(first), len(second))
    return next((at for at in range(size) if first[at] != second[at]), size)


def _shared_opening(replies: list[Any], where: str) -> Any:
    """The prompt of a pair that has it inside both of its replies."""
    chosen, rejected = replies
    if isinstance(chosen, str) and isinstance(rejected, str):
        common = chosen[: shared_length(chosen, rejected)]
        # Back to the end of a word, so that the replies begin with whole ones.
        prompt: Any = common if common[-1:].isspace() or len(common.split()) < 2 else common.rsplit(None, 1)[0]
        prompt = prompt.rstrip()
    else:
        prompt = chosen[: shared_length(chosen[:-1], rejected[:-1])]
    if not prompt:
        raise InputError(f"{where}: `chosen` and `rejected` do not begin with the same prompt. Add a `prompt` column.")
    return prompt
