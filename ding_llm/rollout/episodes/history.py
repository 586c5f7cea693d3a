"""Turns a growing conversation into token ids, without tokenising again what the model sampled."""

from dataclasses import dataclass, replace
from typing import Any

from ding_llm.data import Problem
from ding_llm.data.chat.control_tokens import escaped
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.data.chat.tool_text import with_calls_as_text, with_tools_described
from ding_llm.data.chat.transcript import squeezed

Messages = list[dict[str, Any]]


@dataclass
class _Sampled:
    """A reply of the model's."""

    context: str
    """The rendered context of the reply."""
    tokens: list[int]
    """That context's ids, and the reply's."""
    text: str
    index: int
    """Its place among the messages."""
    message: dict[str, Any]
    content: str
    """The message's content, before any edit."""


class History:
    """Remembers an episode's replies, so that a later prompt which shows one unchanged has its sampled ids."""

    def __init__(self, encoder: PromptEncoder, stop_ids: frozenset[int], problem: Problem) -> None:
        self._encoder = encoder
        self._stop_ids = stop_ids
        self._problem = problem
        self._plain = isinstance(problem.prompt, str) and not encoder.uses_template
        self._replies: list[_Sampled] = []

    def offer(self, schemas: list[dict[str, Any]]) -> None:
        """Show these tools in every prompt."""
        self._problem = replace(self._problem, row=self._problem.row | {"tools": schemas})

    def context(self, messages: Messages) -> tuple[str, list[int]]:
        """The text and ids that ask for the next reply. Where the template has rewritten history, the ids are new."""
        text = self._render(messages, for_reply=True)
        for reply in reversed(self._replies):
            if (rest := self._text_after(reply, text, messages)) is not None:
                # With the template's end of turn, so that no tokenizer takes the rest for the start of a text.
                ids = self._encoder.tokenize(rest, self._problem, plain=False) if rest else []
                doubled = reply.tokens[-1] in self._stop_ids and (not ids or ids[0] == reply.tokens[-1])
                return text, (reply.tokens[:-1] if doubled else reply.tokens) + ids
        return text, self._encoder.tokenize(text, self._problem, plain=self._plain)

    def record(self, messages: Messages, context: str, tokens: list[int], text: str) -> Messages:
        """Note a reply, and return the messages with it: as a new one, or as the rest of a final assistant message."""
        if messages[-1]["role"] == "assistant":
            index = len(messages) - 1
            content = (messages[-1].get("content") or "") + text
        else:
            index = len(messages)
            content = text
        message = {"role": "assistant", "content": content}
        self._replies.append(_Sampled(context, tokens, text, index, message, content))
        return [*messages[:index], message]

    def _text_after(self, reply: _Sampled, text: str, messages: Messages) -> str | None:
        """What follows an earlier reply in the text; None unless both it and its context are shown as they were."""
        if reply.index >= len(messages) or not text.startswith(reply.context):
            return None
        shown = self._shown_form(reply, messages)
        if shown is None:
            return None
        rest = text[len(reply.context) :]
        if rest.startswith(shown):
            return rest[len(shown) :]
        if shown.strip() and rest.lstrip().startswith(shown.strip()):  # Other spaces around it are no rewriting.
            return rest.lstrip()[len(shown.strip()) :]
        return None

    def _shown_form(self, reply: _Sampled, messages: Messages) -> str | None:
        """The text by which a prompt shows an earlier reply; None if its message has been changed."""
        message = messages[reply.index]
        if message is not reply.message or not message.get("tool_calls"):
            return reply.text if message.get("content") == reply.content else None
        # The template spells the calls in its own way, up to its end of turn.
        shown = self._render(messages[: reply.index + 1], for_reply=False)[len(reply.context) :]
        stop_tokens = self._encoder.tokenizer.convert_ids_to_tokens(list(self._stop_ids))
        end = max((shown.rfind(token) for token in stop_tokens if token in shown), default=len(shown.rstrip()))
        return shown[:end] if squeezed(message["content"] or "") in squeezed(shown[:end]) else None

    def _render(self, messages: Messages, for_reply: bool) -> str:
        if self._plain:
            return self._render_without_template(messages)
        continues = for_reply and messages[-1]["role"] == "assistant"
        return self._encoder.render(
            messages, self._problem, add_generation_prompt=for_reply and not continues, continue_final_message=continues
        )

    def _render_without_template(self, messages: Messages) -> str:
        # What opens the episode is a prompt as the user rendered it. Later observations and results are text.
        roles = [message["role"] for message in messages]
        first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
        messages = messages[:first_reply] + [
            message if message["role"] == "assistant" else escaped(self._encoder.tokenizer, message)
            for message in messages[first_reply:]
        ]
        if system := self._problem.system_prompt or self._encoder.data.system_prompt:
            messages = [{"role": "system", "content": system}, *messages]
        if isinstance(tools := self._problem.row.get("tools"), list):
            messages = with_tools_described(messages, tools)
        text = ""
        previous_role = None
        for message in with_calls_as_text(messages):
            if previous_role and message["role"] != "assistant":
                text += "\n" if previous_role == "assistant" else "\n\n"
            text += message["content"]
            previous_role = message["role"]
        return text
