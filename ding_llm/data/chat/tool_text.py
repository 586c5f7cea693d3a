"""Tool calls as text: written out for templates that know no tools, and read from replies."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .call_forms import Call, Untyped, checked_call, literal, read_json, split_calls
from .reasoning import answer_span, open_marks

CALL_FORMAT = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
_BARE_CALL = re.compile(r'[\s\[]*\{(?=.*"name"\s*:).*"(?:arguments|parameters)"\s*:', re.DOTALL)


def with_tools_described(messages: list[dict[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    """The messages with the tools listed in the first, as not every template takes a system message."""
    listed = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    description = f"To call one of these tools, write {CALL_FORMAT}\n{listed}"
    first = messages[0]
    content = first.get("content") or ""
    content = f"{content}\n\n{description}" if first["role"] == "system" else f"{description}\n\n{content}"
    return [first | {"content": content}, *messages[1:]]


def with_calls_as_text(
    messages: list[dict[str, Any]], keep: Callable[[dict[str, Any]], bool] = lambda _: False
) -> list[dict[str, Any]]:
    """Calls become part of the assistant's text, and their results one user message; but not for a turn to `keep`."""
    plain: list[dict[str, Any]] = []
    turn: dict[str, Any] = {}
    for index, message in enumerate(messages):
        is_result = message["role"] == "tool"
        if not is_result:
            turn = message  # Results belong to the turn that called for them.
        content = message.get("content") or ""
        if not (is_result or message.get("tool_calls")) or keep(turn):
            plain.append(message)
        elif message.get("tool_calls"):
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(others | {"content": content + "".join(map(_as_text, message["tool_calls"]))})
        elif index > 0 and messages[index - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n<tool_response>{content}</tool_response>"
        else:
            plain.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
    return plain


def _as_text(call: dict[str, Any]) -> str:
    function = call.get("function", call)
    body = _json({"name": function.get("name"), "arguments": function.get("arguments")})
    return f"<tool_call>{body}</tool_call>"


def read_calls(text: str, tools: Sequence[Any] = ()) -> tuple[str, list[Call]]:
    """The text around a reply's calls, and the calls. A malformed one is a `ValueError`.

    They may be in any family's form, or be a reply of only JSON (Llama). One that the model only thinks about is none.
    The schemas of the `tools` give a type to the arguments of forms that have none.
    """
    written, last = split_calls(text, open_marks)
    if written:
        around = "".join(call.before for call in written) + last
        return around.rstrip(), [_typed(call, tools) for block in written for call in block.read()]
    start, end = answer_span(text)
    if _BARE_CALL.match(text, start, end):
        values = read_json(text[start:end])
        if all(isinstance(value, dict) and value.keys() & {"arguments", "parameters"} for value in values):
            return text[:start], list(map(checked_call, values))
    return text, []


def _typed(call: Call, tools: Sequence[Any]) -> Call:
    functions = {function["name"]: function for function in (tool.get("function", tool) for tool in tools)}
    schemas = functions.get(call["name"], {}).get("parameters", {}).get("properties", {})
    arguments = {
        key: _value(str(value), schemas.get(key, {})) if isinstance(value, Untyped) else value
        for key, value in call["arguments"].items()
    }
    return checked_call(call | {"arguments": arguments})


def _value(text: str, schema: dict[str, Any]) -> Any:
    """What the text spells; but the text itself where a string is allowed, unless that is a null which is, too."""
    types = _json([choice.get("type") for choice in schema.get("anyOf", [schema])])
    is_null = (schema.get("nullable") or "null" in types) and text in ("null", "None")
    if "string" in types and not is_null:
        return text
    try:
        return literal(text)
    except ValueError:
        return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
