"""Turns prompts into token ids."""

import json
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config.schema import DataConfig
from ding_llm.data.problems import Problem
from ding_llm.errors import InputError, first_line

from .control_tokens import escaped, leading_ids, token_ids
from .template_probe import TemplateProbe
from .tool_text import with_calls_as_text, with_tools_described


@dataclass
class PromptEncoder:
    """Renders prompts with the chat template and the config's system prompt, and tokenises them."""

    tokenizer: Any
    data: DataConfig
    context_tokens: int | None

    @property
    def uses_template(self) -> bool:
        """Whether a string prompt becomes a user turn."""
        return bool(self.data.use_chat_template and self.tokenizer.chat_template)

    def encode(self, problem: Problem) -> list[int]:
        """The ids from which the model is to go on. It continues a last message that is the assistant's."""
        prompt = problem.prompt
        if isinstance(prompt, str) and not self.uses_template:
            system = problem.system_prompt or self.data.system_prompt
            return self.tokenize(f"{system}\n\n{prompt}" if system else prompt, problem, plain=True)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        unfinished = messages[-1]["role"] == "assistant"
        text = self.render(messages, problem, add_generation_prompt=not unfinished, continue_final_message=unfinished)
        return self.tokenize(text, problem, plain=False)

    def fitting(self, problems: list[Problem]) -> list[Problem]:
        """The problems within `data.max_prompt_tokens`. Any other that leaves no room for a reply is an error."""
        limit = self.data.max_prompt_tokens
        kept = []
        room = min(filter(None, (limit, self.context_tokens)), default=inf)
        overheads: dict[Any, int] = {}
        for problem in problems:
            if not problem.prompt:  # An environment will give one.
                kept.append(problem)
                continue
            # A text has no more tokens than bytes, so most prompts need not be tokenised to know that they fit.
            shape, text_bytes = _shape(problem)
            size = overheads.get(shape, 0) + text_bytes
            if shape not in overheads or size >= room:
                size = len(self.encode(problem))
                if shape is not None:
                    overheads.setdefault(shape, size)
            if limit is not None and size > limit:
                continue
            if self.context_tokens is not None and size >= self.context_tokens:
                raise InputError(
                    f"{problem.where}: the prompt has {size} tokens, which leaves no room for a reply in the model's "
                    f"context of {self.context_tokens}. Shorten it, or set data.max_prompt_tokens below "
                    f"{self.context_tokens} to drop such prompts."
                )
            kept.append(problem)
        if not kept:
            raise InputError(f"Every prompt is longer than data.max_prompt_tokens={limit}. Raise it.")
        if dropped := len(problems) - len(kept):
            logger.warning("Dropped %d of %d prompts for having over %d tokens.", dropped, len(problems), limit)
        return kept

    def render(self, messages: list[dict[str, Any]], problem: Problem, **ending: bool) -> str:
        """The conversation as text for `tokenize`. Only the template and the assistant can write control tokens."""
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{problem.where}: the row is a list of messages, but the tokenizer has no chat template. "
                "Use an instruct model, or string prompts."
            )
        try:
            return self._render(messages, problem, ending, parse_arguments=True)
        except InputError:
            if not any(message.get("tool_calls") for message in messages):
                raise
            return self._render(messages, problem, ending, parse_arguments=False)

    def _render(
        self, messages: list[dict[str, Any]], problem: Problem, ending: dict[str, bool], parse_arguments: bool
    ) -> str:
        messages = [_for_templates(message, parse_arguments) for message in messages]
        system = problem.system_prompt or self.data.system_prompt
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        messages = [
            message if message["role"] == "assistant" else escaped(self.tokenizer, message) for message in messages
        ]
        try:
            tools = escaped(self.tokenizer, _parsed(problem.row.get("tools") or None)) or None
            options = _parsed(problem.row.get("chat_template_kwargs") or None) or {}
            if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
                messages, tools = self._supported_by_template(messages, tools, options)
            text: str = self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **ending, **options)
        except Exception as error:  # A template is a program, and raises whatever it likes.
            raise InputError(f"{problem.where}: the chat template refuses this row: {first_line(error)}") from error
        return text

    def _supported_by_template(
        self, messages: list[dict[str, Any]], tools: Any, options: dict[str, Any]
    ) -> tuple[list[dict[str, Any]], Any]:
        """The messages and tools, with what the template would refuse, or leave out without a word, as text."""
        template = str(self.tokenizer.chat_template)
        has_system = messages[0]["role"] == "system"
        probe = TemplateProbe(self.tokenizer, template, json.dumps(options, default=str), has_system, bool(tools))
        if tools and not probe.shows_tools():  # The calls too, so that they have the form which the model is told.
            return with_calls_as_text(with_tools_described(messages, tools)), None
        return with_calls_as_text(messages, keep=probe.shows_calls), tools

    def tokenize(self, text: str, problem: Problem, plain: bool) -> list[int]:
        """The ids of a text from `render`; or, if `plain`, of one that no template made."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{problem.where}: the text holds half of a surrogate pair. Remove it.") from None
        ids = token_ids(self.tokenizer, text)
        if not ids:
            raise InputError(f"{problem.where}: the tokenizer makes no tokens of the prompt. Check both.")
        if not plain:  # A template writes its own special tokens.
            return ids
        # Take what the tokenizer puts before a text (BOS), but only once, and not what it puts after (EOS).
        lead = leading_ids(self.tokenizer, text)
        return ids if ids[: len(lead)] == lead else lead + ids


def _shape(problem: Problem) -> tuple[Any, int]:
    """What decides the tokens that a template adds, and the bytes of the text. None: only encoding it tells."""
    prompt = problem.prompt
    messages = [{"role": "", "content": prompt}] if isinstance(prompt, str) else prompt
    has_more_fields = any(len(message) != 2 for message in messages)
    if has_more_fields or problem.row.get("tools") or problem.row.get("chat_template_kwargs"):
        return None, 0
    try:
        size = sum(len(message["content"].encode()) + 2 for message in messages)
        size += len((problem.system_prompt or "").encode())
    except (AttributeError, KeyError, UnicodeEncodeError):
        return None, 0
    return (bool(problem.system_prompt), *(message["role"] for message in messages)), size


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    """The value without its null entries. Arrow gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _for_templates(message: dict[str, Any], parse_arguments: bool) -> dict[str, Any]:
    """A copy of the message in the form that templates take.

    Most encode a call's arguments as JSON, and would encode a string of it twice. Some need the string.
    """
    null_content = {"content": None} if "content" in message else {}
    message = null_content | _without_nulls(dict(message))
    if isinstance(message.get("content"), list):  # Templates of text models would print the list as Python source.
        message["content"] = "".join(part["text"] for part in message["content"])
    if isinstance(message.get("tool_calls"), list):
        for call in message["tool_calls"]:
            with suppress(KeyError, TypeError, ValueError):
                function = call["function"]
                is_text = isinstance(function["arguments"], str)
                if parse_arguments and is_text:
                    function["arguments"] = json.loads(function["arguments"])
                elif not parse_arguments and not is_text:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message
