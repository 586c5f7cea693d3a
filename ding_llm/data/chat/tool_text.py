"""Tool calls as text: written out for templates that know no tools, and read from replies."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .reasoning import answer_span

CALL_FORMAT = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>]+)>")
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_MARKERS = re.compile(r"^\s*(<\|python_tag\|>|\[TOOL_CALLS\])")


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
            plain.append({"role": "assistant", "content": content + "".join(map(_as_text, message["tool_calls"]))})
        elif index > 0 and messages[index - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n<tool_response>{content}</tool_response>"
        else:
            plain.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
    return plain


def _as_text(call: dict[str, Any]) -> str:
    function = call.get("function", call)
    body = _json({"name": function.get("name"), "arguments": function.get("arguments")})
    return f"<tool_call>{body}</tool_call>"


def read_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The text around the calls, and each one's name and arguments. A malformed call is a `ValueError`.

    Reads `<tool_call>` tags around JSON or `<function=>` (Hermes, Qwen), and a reply of only JSON (Llama, Mistral).
    """
    start, end = answer_span(text)  # A call that the model only thinks about is none.
    thought, said = text[:start], text[start:end]
    if tagged := _TAGGED.findall(said):
        return thought + _TAGGED.sub("", said).rstrip(), [_tagged(body) for body in tagged]
    try:
        value = json.loads(_MARKERS.sub("", said))
        calls = value if isinstance(value, list) else [value]
        if calls and all(call.keys() & {"arguments", "parameters"} for call in calls):
            return thought, list(map(_call, calls))
    except (ValueError, AttributeError, RecursionError):
        if _MARKERS.match(said):
            raise ValueError("the call is not valid JSON") from None
    return text, []


def _tagged(body: str) -> dict[str, Any]:
    if function := _FUNCTION.match(body.strip()):
        return {"name": function[1], "arguments": dict(_PARAMETER.findall(body))}
    try:
        return _call(json.loads(body))
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("the call is not valid JSON") from None


def _call(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("the call has no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    call = {"name": value["name"], "arguments": arguments}
    _json(call).encode()  # An escape may spell half of a surrogate pair, which no tokenizer takes.
    return call


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
