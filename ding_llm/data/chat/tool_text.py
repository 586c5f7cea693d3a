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
    """In the first message, as not every template takes a system message."""
    listed = "\n".join(_json(each.get("function", each)) for each in tools)
    text = f"To call one of these tools, write {CALL_FORMAT}\n{listed}"
    first, own = messages[0], messages[0].get("content") or ""
    return [first | {"content": f"{own}\n\n{text}" if first["role"] == "system" else f"{text}\n\n{own}"}, *messages[1:]]


def with_calls_as_text(
    messages: list[dict[str, Any]], keep: Callable[[dict[str, Any]], bool] = lambda _: False
) -> list[dict[str, Any]]:
    """Calls become part of the assistant's text, and their results one user message; but not for a turn to `keep`."""
    plain: list[dict[str, Any]] = []
    turn: dict[str, Any] = {}
    for at, message in enumerate(messages):
        turn = turn if message["role"] == "tool" else message
        content = message.get("content") or ""
        if (message["role"] != "tool" and not message.get("tool_calls")) or keep(turn):
            plain.append(message)
        elif message.get("tool_calls"):
            calls = (each.get("function", each) for each in message["tool_calls"])
            written = [_json({"name": each.get("name"), "arguments": each.get("arguments")}) for each in calls]
            plain.append(
                {
                    "role": "assistant",
                    "content": content + "".join(f"<tool_call>{each}</tool_call>" for each in written),
                }
            )
        elif at and messages[at - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n<tool_response>{content}</tool_response>"
        else:
            plain.append({"role": "user", "content": f"<tool_response>{content}</tool_response>"})
    return plain


def read_calls(text: str) -> tuple[str, list[dict[str, Any]]]:
    """The text around the calls, and each one's name and arguments. A malformed call is a `ValueError`.

    Reads `<tool_call>` tags around JSON or `<function=>` (Hermes, Qwen), and a reply of only JSON (Llama, Mistral).
    """
    start, end = answer_span(text)  # A call that the model only thinks about is none.
    thought, said = text[:start], text[start:end]
    if tagged := _TAGGED.findall(said):
        return thought + _TAGGED.sub("", said).rstrip(), [_tagged(each) for each in tagged]
    try:
        value = json.loads(_MARKERS.sub("", said))
        calls = value if isinstance(value, list) else [value]
        if calls and all(each.keys() & {"arguments", "parameters"} for each in calls):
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
