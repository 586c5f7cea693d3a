"""Finds out what a chat template does with tools, by rendering a small conversation.

Its source does not tell: templates mention tools and then ignore them, drop calls, or refuse results.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

_FUNCTION = {
    "name": "probed_tool",
    "description": "Probes.",
    "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]},
}
_TOOL = {"type": "function", "function": _FUNCTION, **_FUNCTION}  # Templates read either form.


@dataclass(frozen=True)
class TemplateProbe:
    """Asks one template what it shows. The fields are all that the answers depend on, and so key their cache."""

    tokenizer: Any
    template: str
    options: str
    """The template's own arguments, as JSON."""
    has_system: bool
    has_tools: bool

    def shows_tools(self) -> bool:
        return _shows_tools(self)

    def shows_calls(self, message: dict[str, Any]) -> bool:
        """Whether it shows the calls of an assistant's turn that is shaped like this one, and their results."""
        content = message.get("content")
        count = 2 if len(message.get("tool_calls") or ()) > 1 else 1
        return _shows_calls(self, "Well." if content else content, count)

    def render(self, *later: dict[str, Any]) -> str:
        """A small conversation that ends on the `later` messages; empty if the template refuses it."""
        opening = [{"role": "user", "content": "Go."}]
        if self.has_system:
            opening.insert(0, {"role": "system", "content": "Help."})
        options = {"tools": [_TOOL] if self.has_tools else None, "add_generation_prompt": True, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template([*opening, *later], **json.loads(self.options) | options))
        except Exception:  # A template is a program, and raises whatever it likes.
            return ""


@lru_cache(256)
def _shows_tools(probe: TemplateProbe) -> bool:
    return "probed_tool" in probe.render()


@lru_cache(256)
def _shows_calls(probe: TemplateProbe, content: str | None, count: int) -> bool:
    ids = [f"call{number:05}" for number in range(count)]
    results = [{"role": "tool", "tool_call_id": key, "name": "probed_tool", "content": f"got_{key}"} for key in ids]
    for form in (dict, json.dumps):  # Some templates need the arguments as a string.
        functions = {key: {"name": "probed_tool", "arguments": form({"x": f"gave_{key}"})} for key in ids}
        calls = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
        text = probe.render({"role": "assistant", "content": content, "tool_calls": calls}, *results)
        if all(f"gave_{key}" in text and f"got_{key}" in text for key in ids):
            return True
    return False
