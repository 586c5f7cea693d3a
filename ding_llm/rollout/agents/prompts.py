"""Turns an agent's call into token ids, which go on from those of the reply that it continues."""

import json
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any

from ding_llm.data import Problem
from ding_llm.data.chat.call_reader import call_reader
from ding_llm.data.chat.control_tokens import continuing_ids
from ding_llm.data.chat.conversation import Conversation
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.data.chat.messages import parts_of
from ding_llm.data.chat.template import ChatTemplate, Messages
from ding_llm.data.chat.template_probe import shared_start, squeezed
from ding_llm.data.chat.turns import Unusable, text_after

from .call_tree import Node
from .chat import ChatRequest, Refusal, assistant_message

# Marks a place in a rendered conversation. It passes through JSON unchanged, and no message can hold it.
_HERE = f"here{secrets.token_hex(12)}"


class PromptWriter:
    """Writes the prompt of one call."""

    def __init__(
        self, encoder: PromptEncoder, declared_stop_ids: frozenset[int], problem: Problem, request: ChatRequest
    ) -> None:
        tokenizer = encoder.tokenizer
        self._request = request
        row = {"tools": request.tools, "chat_template_kwargs": problem.row.get("chat_template_kwargs")}
        self._problem = replace(problem, prompt=request.messages, row=row, text_prompt=None, where="The request")
        known = ChatTemplate.of(tokenizer).variables()
        self.variables = {name: value for name, value in request.template_variables.items() if name in known}
        if self.variables:
            variables = encoder.data.chat_template_kwargs | self.variables
            encoder = replace(encoder, data=encoder.data.model_copy(update={"chat_template_kwargs": variables}))
        probe = encoder.probe(self._problem)
        self.reasoning_form = probe.reasoning
        self.reader = call_reader(tokenizer, probe, declared_stop_ids) if request.tools else None
        self.encoder = replace(encoder, tools_as_text=True) if self.reader and self.reader.needs_text_form else encoder
        self._conversation = Conversation(self.encoder, declared_stop_ids, self._problem)
        self.stop_ids = self._conversation.stop_ids
        self._messages = _with_format_asked_for(request)

    @cached_property
    def template_ids(self) -> list[int]:
        """The prompt as the template shows the messages, tokenised anew."""
        return self.encoder.tokenize(self._text(self._messages), self._problem, plain=False)

    def extending(self, parent: Node) -> list[int] | None:
        """The parent's ids as they were sampled, and those of what follows. None if the template hides its end."""
        messages = list(self._messages)
        if self._request.continues and parent.index == len(messages) - 1:
            return list(parent.tokens)
        stand_in, closing = self._stand_in(messages[parent.index])
        messages[parent.index] = stand_in
        _, found, after = self._text(messages).partition(_HERE)
        rest = text_after(after, closing) if found else None
        return None if rest is None else self._conversation.joined(list(parent.tokens), rest)

    def is_as_template_shows(self, ids: list[int]) -> bool:
        """Whether the ids spell what the template does, but for spacing."""
        decode = self.encoder.tokenizer.decode
        return squeezed(decode(ids)) == squeezed(decode(self.template_ids))

    def forced_call(self) -> list[int]:
        """The start of a tool call, if the request demands one. The model is given it, and writes the rest."""
        request = self._request
        if request.tool_choice != "required":
            return []
        names = [tool["function"]["name"] for tool in request.tools]
        if request.required_tool:
            names = [name for name in names if name == request.required_tool]
        if not names:
            raise Refusal("`tool_choice` demands a tool that `tools` does not list.")
        if request.continues:
            raise Refusal("`tool_choice` cannot demand a call in a message that is continued. Remove either.")
        if len(names) > 1:
            start = self._written_call(_HERE, {}).partition(_HERE)[0]
        else:
            start = shared_start(self._written_call(names[0], {}), self._written_call(names[0], {_HERE: ""}))
        # A tokenizer joins a space or a brace to what follows it.
        return continuing_ids(self.encoder.tokenizer, start.rstrip(" {"))

    def _stand_in(self, reply: dict[str, Any]) -> tuple[dict[str, Any], str]:
        """A message with a mark near its end, and what the model writes between that and its stop token."""
        if not reply.get("tool_calls"):
            return {"role": "assistant", "content": _HERE}, ""
        *calls, last = reply["tool_calls"]
        marked = last | {"function": last["function"] | {"arguments": {"x": _HERE}}}
        stand_in = reply | {"tool_calls": [*calls, marked]}
        closing = self.encoder.render([{"role": "user", "content": "?"}, stand_in], self._problem).partition(_HERE)[2]
        for token in self.stop_ids:
            closing = closing.partition(self.encoder.tokenizer.decode([token]))[0]
        return stand_in, closing

    def _written_call(self, name: str, arguments: dict[str, Any]) -> str:
        """A reply that makes this call, as the template spells it."""
        messages = [*self._messages, assistant_message("", "", [("", name, arguments)])]
        try:
            turn = self.encoder.turn_writer(self._problem, messages).turn(messages)
        except Unusable as reason:
            raise Refusal(f"`tool_choice` cannot demand a call here, because {reason}. Use `auto`.") from None
        written = text_after("".join(turn), self._text(self._messages))
        if written is None or name not in written:
            raise Refusal("This model's chat template shows no way to begin a call for `tool_choice`. Use `auto`.")
        return written

    def _text(self, messages: Messages) -> str:
        if self._request.continues:
            return self.encoder.prompt_text(messages, self._problem)
        return self.encoder.render(messages, self._problem, add_generation_prompt=True)


def _with_format_asked_for(request: ChatRequest) -> Messages:
    """The messages, of which the last asks for JSON if the request wants that. Sampling is never constrained."""
    *earlier, last = request.messages
    if request.json_schema is None or last["role"] == "assistant":
        return request.messages
    schema = f" that follows this schema: {json.dumps(request.json_schema, ensure_ascii=False)}"
    instruction = f"\n\nGive your answer as only a JSON object{schema if request.json_schema else '.'}"
    return [*earlier, last | {"content": [*parts_of(last["content"]), {"type": "text", "text": instruction}]}]
