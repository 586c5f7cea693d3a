"""The columns of a user's dataset, whatever it is for."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

from ding_llm.errors import InputError, one_of, suggest

PROMPT_KEYS = ("prompt", "question", "problem", "query", "instruction", "input")
MESSAGE_KEYS = ("messages", "message")
SHAREGPT_KEYS = ("conversations", "conversation")
CONVERSATION_KEYS = MESSAGE_KEYS + SHAREGPT_KEYS
ANSWER_KEYS = ("answer", "solution", "ground_truth", "final_answer", "target", "label")
REPLY_KEYS = ("completion", "response", "answer", "output", "solution", "target")
SYSTEM_KEYS = ("system", "system_prompt")
USUAL_NAMES = frozenset({*PROMPT_KEYS, *CONVERSATION_KEYS, *ANSWER_KEYS, *REPLY_KEYS, "text", "chosen", "rejected"})
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "bot", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "system": "system",
}


def normal(name: Any) -> str:
    """A column's name, regardless of case and spacing."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).replace("\u200b", "").lower().split())


def columns_of(rows: Sequence[tuple[str, Any]]) -> list[str]:
    found: dict[str, Any] = {}
    for where, row in rows:
        if not isinstance(row, dict | Mapping):
            raise InputError(f'{where}: a row must be an object such as {{"prompt": ...}}, not {row!r:.40}.')
        found.update(row)
    refuse_media(rows, matching(list(found), _MEDIA_KEYS))
    return list(found)


def refuse_media(rows: Sequence[tuple[str, Any]], columns: Sequence[str]) -> None:
    for column in columns:
        for where, row in rows:
            if (value := row.get(column)) is not None and not (isinstance(value, str | list) and not value):
                raise InputError(
                    f"{where}: {column!r} holds media, but only text is supported for now. "
                    "If the text is enough by itself, remove or rename the column."
                )


def matching(columns: Sequence[str], usual: Sequence[str]) -> list[str]:
    return [column for column in columns if normal(column) in usual]


def find_column(
    name: str, columns: Sequence[str], key: str, given: str | None, usual: Sequence[str] = ()
) -> str | None:
    """The column that the config's `key` names, or else the only one with a usual name."""
    if given in columns:
        return given
    found = matching(columns, usual if given is None else [normal(given)])
    if given is not None and len(found) != 1:
        raise InputError(f"{name} has no column {given!r}, which {key} names. {suggest(given, map(str, columns))}")
    return found[0] if len(found) == 1 else None


def as_number(value: Any, where: str, column: str) -> float:
    """A number, which a CSV file holds as text: with a decimal point or comma, or as a percentage."""
    text = str(value).strip().replace("\u2212", "-")
    digits = text.removesuffix("%").strip()
    if re.fullmatch(r"-?\d+,\d+", digits) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", digits):
        digits = digits.replace(",", ".")
    try:
        if isfinite(number := float(digits)):
            return number / 100 if text.endswith("%") else number
    except ValueError:
        pass
    raise InputError(f"{where}: {column!r} is {value!r:.40}, which is not clearly a number. Write it like 1234.5.")


def checked_messages(messages: list[Any], where: str) -> list[dict[str, Any]]:
    """The messages, with those of ShareGPT's layout as `role` and `content`."""
    messages = [_from_sharegpt(message, where) for message in messages]
    for message in messages:
        if not _is_message(message):
            parts = message.get("content") if isinstance(message, Mapping) else None
            if isinstance(parts, list) and any(
                re.match("image|video|audio", str(dict(each).get("type")))
                for each in parts
                if isinstance(each, Mapping)
            ):
                raise InputError(f"{where}: a message holds media, but only text is supported for now. Remove it.")
            raise InputError(f"{where}: each message needs a `role` and text as `content`, unlike {message!r:.60}.")
    return messages


def _from_sharegpt(message: Any, where: str) -> Any:
    if not isinstance(message, Mapping):
        return message
    if message.get("role") in ("human", "gpt"):
        return {**message, "role": _SHAREGPT_ROLES[message["role"]]}
    if "role" in message or "from" not in message:
        return message
    speaker = one_of(f"speaker in {where}:", normal(message["from"]), list(_SHAREGPT_ROLES))
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES[speaker], "content": message.get("value")}
    try:
        calls = json.loads(message["value"])
        functions = [
            {"name": call["name"], "arguments": call["arguments"]}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{where}: a function_call is not JSON with a `name` and `arguments`. Correct it.") from None
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call} for call in functions],
    }


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
