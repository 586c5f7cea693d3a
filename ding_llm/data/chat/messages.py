"""Checks a list of chat messages that came from a dataset or an environment."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ding_llm.data.columns import normal
from ding_llm.errors import InputError, one_of

_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "bot", "bing", "bard", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool", "function_response"], "tool"),
    "system": "system",
}


def checked_messages(messages: list[Any], where: str) -> list[dict[str, Any]]:
    """The messages, with those of ShareGPT's layout as `role` and `content`. Anything but text is an error."""
    messages = [_from_sharegpt(message, where) for message in messages]
    for message in messages:
        if _is_text_message(message):
            continue
        if _holds_media(message):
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


def _is_text_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _holds_media(message: Any) -> bool:
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list):
        return False
    return any(re.match("image|video|audio", str(part.get("type"))) for part in parts if isinstance(part, Mapping))
