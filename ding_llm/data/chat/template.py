"""Applies a tokenizer's chat template, in a way that gives the same text on any day."""

import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, Self, TypeAlias

from ding_llm.errors import InputError

from .image_tokens import IMAGE

Messages: TypeAlias = list[dict[str, Any]]

CLOCK = "strftime_now"
_DATE = "2026-01-01"
_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "raise_exception"})


@dataclass(frozen=True)
class ChatTemplate:
    """A template with the values of its own variables. Two are equal if they render alike, so one can key a cache."""

    tokenizer: Any
    source: str
    options_json: str
    options: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, tokenizer: Any, options: dict[str, Any] | None = None) -> Self:
        template = tokenizer.chat_template
        source = "".join(template.values()) if isinstance(template, dict) else str(template)
        options = dict(options or {})
        options_json = json.dumps(options, default=str)
        try:
            now = datetime.fromisoformat(str(options.get(CLOCK, _DATE)))
        except ValueError:
            raise InputError(f"{CLOCK} in chat_template_kwargs is a date, such as {_DATE}. Correct it.") from None
        return cls(tokenizer, source, options_json, options | {CLOCK: now.strftime})

    def apply(self, messages: Messages, tools: Any = None, **ending: bool) -> str:
        """The messages as text. The content of each is a string, with `IMAGE` where one stands."""
        return _applied(self, messages, tools, ending, _needs_parts(self))

    def variables(self) -> frozenset[str]:
        """The names that the template reads, and that its options may set."""
        return _variables(self.source)


def _applied(template: ChatTemplate, messages: Messages, tools: Any, ending: dict[str, bool], as_parts: bool) -> str:
    messages = [_with_parts(message, as_parts) for message in messages]
    text: str = template.tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, **ending, **template.options
    )
    return text


def _with_parts(message: dict[str, Any], always: bool) -> dict[str, Any]:
    """The message with its content as a list of parts, if it has an image. A text model would print the list."""
    content = message.get("content")
    if not isinstance(content, str) or not (always or IMAGE in content):
        return message
    pieces = [piece for piece in re.split(f"({IMAGE})", content) if piece] or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


@lru_cache(256)
def _needs_parts(template: ChatTemplate) -> bool:
    """Whether it leaves out content that is a plain string, as the templates of many vision models do."""

    def shown(roles: tuple[str, ...], as_parts: bool) -> int:
        messages = [{"role": role, "content": "probed_text"} for role in roles]
        try:
            return _applied(template, messages, None, {}, as_parts).count("probed_text")
        except Exception:  # A template is a program, and raises whatever it likes.
            return 0

    for roles in ("system", "user", "assistant", "user"), ("user", "assistant", "user"), ("user",):
        as_strings, as_parts = shown(roles, False), shown(roles, True)
        if as_strings or as_parts:
            return as_parts > as_strings
    return False


@lru_cache(32)
def _variables(source: str) -> frozenset[str]:
    import jinja2.meta

    # transformers adds this block to the language.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return frozenset(jinja2.meta.find_undeclared_variables(tree)) - _OWN_VARIABLES
    except jinja2.TemplateError as error:
        raise InputError(f"The chat template is not valid Jinja: {error} Correct it.") from None
