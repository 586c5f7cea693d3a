"""Turns prompts into token ids."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from ..config.schema import DataConfig
from ..errors import InputError, first_line
from ..log import logger
from .problems import Problem


@dataclass
class PromptEncoder:
    tokenizer: Any
    data: DataConfig
    context_tokens: int | None

    @property
    def uses_template(self) -> bool:
        """Whether a string prompt becomes a user turn."""
        return bool(self.data.use_chat_template and self.tokenizer.chat_template)

    def encode(self, problem: Problem) -> list[int]:
        prompt = problem.prompt
        if isinstance(prompt, str) and not self.uses_template:
            system = self.data.system_prompt
            return self.tokenize(f"{system}\n\n{prompt}" if system else prompt, problem, plain=True)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        unfinished = messages[-1]["role"] == "assistant"
        text = self.render(messages, problem, add_generation_prompt=not unfinished, continue_final_message=unfinished)
        return self.tokenize(text, problem, plain=False)

    def fitting(self, problems: list[Problem]) -> list[Problem]:
        """The problems within `data.max_prompt_tokens`. Any other that leaves no room for a reply is an error."""
        limit, kept = self.data.max_prompt_tokens, []
        for problem in problems:
            size = len(self.encode(problem))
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
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{problem.where}: the row is a list of messages, but the tokenizer has no chat template. "
                "Use an instruct model, or string prompts."
            )
        messages = [_for_templates(message) for message in messages]
        if self.data.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.data.system_prompt})
        tools = problem.row.get("tools")
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=json.loads(tools) if tools and isinstance(tools, str) else tools or None,
                tokenize=False,
                **ending,
                **problem.row.get("chat_template_kwargs") or {},
            )
        except Exception as error:  # A template is a program, and raises whatever it likes.
            raise InputError(f"{problem.where}: the chat template refuses this row: {first_line(error)}") from error
        return text

    def tokenize(self, text: str, problem: Problem, plain: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{problem.where}: the text holds half of a surrogate pair. Remove it.") from None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not ids:
            raise InputError(f"{problem.where}: the tokenizer makes no tokens of the prompt. Check both.")
        if not plain:  # A template writes its own special tokens.
            return ids
        # Take what the tokenizer puts before a text (BOS), but only once, and not what it puts after (EOS).
        marked = self.tokenizer.encode(text, verbose=False)
        lead = marked[: next((at for at in range(len(marked)) if marked[at : at + len(ids)] == ids), 0)]
        return ids if ids[: len(lead)] == lead else lead + ids


def _for_templates(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    # Templates of text models would print a list of parts as Python source.
    if isinstance(content := message.get("content"), list):
        message["content"] = "".join(part["text"] for part in content)
    # They also encode arguments as JSON, so a string of JSON would be encoded twice.
    if isinstance(calls := message.get("tool_calls"), list):
        message["tool_calls"] = calls = deepcopy(calls)
        for call in calls:
            with suppress(KeyError, TypeError, ValueError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message
