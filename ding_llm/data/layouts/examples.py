"""Finds the prompt and the replies in the rows of a supervised or preference dataset."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ding_llm.config.schema import DataConfig
from ding_llm.data.chat.messages import checked_messages
from ding_llm.data.columns import (
    CONVERSATION_KEYS,
    MESSAGE_KEYS,
    NO_IMAGES,
    PROMPT_KEYS,
    REPLY_KEYS,
    SHAREGPT_KEYS,
    SYSTEM_KEYS,
    columns_of,
    find_column,
    matching,
)
from ding_llm.data.problems import Problem
from ding_llm.data.readers import Rows
from ding_llm.errors import InputError

from .images import RowImages
from .prompts import JoinedPrompt, prompt_of, system_prompt_of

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
        prompt = self.problem.prompt
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        answered = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        return [*asked, *answered]


def read_examples(data: DataConfig, name: str, rows: Rows, keys_bind: bool = True) -> list[Sample]:
    """One example for each row: a whole conversation, a prompt and its reply, or plain text.

    Unless `keys_bind`, the config's column names are for another file, and count only where no guess works.
    """
    columns = columns_of(rows)
    named_prompt, named_reply = data.prompt_key, data.answer_key
    if not keys_bind:
        can_guess_reply = len(matching(columns, REPLY_KEYS)) == 1 or matching(columns, CONVERSATION_KEYS)
        if can_guess_reply or named_reply not in columns:
            named_reply = None
        if named_prompt not in columns:
            named_prompt = None
        if data.system_prompt_key not in columns:
            data = data.model_copy(update={"system_prompt_key": None})
        if data.image_key not in (*columns, NO_IMAGES):
            data = data.model_copy(update={"image_key": None})
    joined = JoinedPrompt.find(columns, data, named_prompt)
    prompt_key = _prompt_column(name, columns, named_prompt, joined)
    reply_key = find_column(name, columns, "data.answer_key", named_reply, REPLY_KEYS)
    text_key = _first(columns, ("text",))
    conversation_key = _first(columns, MESSAGE_KEYS)
    if not (reply_key and matching(columns, PROMPT_KEYS)):
        conversation_key = conversation_key or _first(columns, SHAREGPT_KEYS)
    if named_prompt and not (reply_key or conversation_key or text_key):  # It may hold whole conversations.
        where, row = rows[0]
        if _ends_on_reply(_turns(row, prompt_key, where)):
            conversation_key = prompt_key
    is_plain_text = text_key and not matching(columns, REPLY_KEYS)
    if not ((prompt_key and reply_key) or conversation_key or is_plain_text):
        pairs = " For pairs, set algorithm.name=dpo." if matching(columns, ("chosen",)) else ""
        raise InputError(
            f"{name}: cannot tell what to train on in {columns}. Give it `messages`, `text`, or a prompt and a reply, "
            f"whose columns data.prompt_key and data.answer_key can name.{pairs}"
        )
    system_key = find_column(name, columns, "data.system_prompt_key", data.system_prompt_key, SYSTEM_KEYS)
    images = RowImages(data, name, columns)

    samples = []
    for index, (where, row) in enumerate(rows):
        if str(row.get("label")).lower() == "false":
            raise InputError(f"{where}: `label` is false, so this is no reply to imitate. Remove such rows.")
        prompt: Turns = []
        conversation = _turns(row, conversation_key, where) if conversation_key and row.get(conversation_key) else ""
        if _ends_on_reply(conversation) and not named_reply:
            reply = conversation
        elif prompt_key and reply_key:
            prompt = _prompt(row, prompt_key, where, joined)
            reply = _turns(row, reply_key, where)
        elif conversation_key:
            reply = _messages(row, conversation_key, where)
        else:
            reply = _turns(row, text_key, where)
        problem = Problem(prompt, None, dict(row), index, where, system_prompt=system_prompt_of(row, system_key, where))
        plain = not prompt and isinstance(reply, str)
        samples.append(Sample(problem, images.place(problem, [reply], plain), plain))
    return samples


def read_pairs(data: DataConfig, name: str, rows: Rows) -> list[Sample]:
    """One pair for each row. Its prompt is in a column of its own, or is what both replies begin with."""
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
    images = RowImages(data, name, columns)

    samples = []
    for index, (where, row) in enumerate(rows):
        replies: list[Any] = [_turns(row, key, where) for key in keys]
        are_conversations = all(isinstance(reply, list) and reply[0]["role"] != "assistant" for reply in replies)
        if are_conversations or prompt_key is None:
            prompt = _shared_opening(replies, where)
            replies = [reply[len(prompt) :] for reply in replies]
        else:
            prompt = _prompt(row, prompt_key, where, joined)
        problem = Problem(prompt, None, dict(row), index, where, system_prompt=system_prompt_of(row, system_key, where))
        plain = prompt_key is None and not are_conversations
        samples.append(Sample(problem, images.place(problem, replies, plain), plain))
    return samples


def _ends_on_reply(turns: Turns) -> bool:
    return isinstance(turns, list) and turns[-1]["role"] == "assistant"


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
    """The cell as text, or as a list of messages."""
    value = row.get(key)
    if isinstance(value, str) and matching([key], CONVERSATION_KEYS):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return str(value)
    if isinstance(value, str | int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if value and isinstance(value, list | Mapping):
        return checked_messages(value if isinstance(value, list) else [value], where, open_places=True)
    found = f"is {value!r:.40}" if key in row else "is missing"
    raise InputError(f"{where}: {key!r} {found}. Give it text or a list of messages.")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the prefix that the two have in common."""
    size = min(len(first), len(second))
    return next((index for index in range(size) if first[index] != second[index]), size)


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
