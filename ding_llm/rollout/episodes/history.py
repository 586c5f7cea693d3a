"""An episode's conversation: the prompt for each reply, and the message that the reply becomes."""

from dataclasses import replace
from typing import Any

from ding_llm.data import Problem
from ding_llm.data.chat.call_reader import CallReader, call_reader
from ding_llm.data.chat.control_tokens import continuing_ids, escaped
from ding_llm.data.chat.conversation import Conversation, Reply
from ding_llm.data.chat.encoder import IMAGES_NEED_TEMPLATE, PromptEncoder
from ding_llm.data.chat.messages import MEDIA_FIELDS, checked_messages, images_in
from ding_llm.data.chat.reasoning import (
    decode_reply,
    is_reasoning,
    leading_reasoning,
    reasoning_opener,
    split_leading_marks,
    with_opener,
    with_think_tags,
)
from ding_llm.data.chat.template import Messages as Messages
from ding_llm.data.chat.tool_text import with_calls_as_text, with_tools_described
from ding_llm.data.chat.turns import text_in
from ding_llm.data.images import is_image
from ding_llm.errors import InputError


class History(Conversation):
    """Each `context` is sampled from, and its reply then given to `record`."""

    def __init__(self, encoder: PromptEncoder, stop_ids: frozenset[int], problem: Problem) -> None:
        super().__init__(encoder, stop_ids, problem)
        self._plain = encoder.is_plain(problem)
        self._prompt_lengths: dict[str, int] = {}
        """The number of ids of each context."""
        self._latest: dict[int, tuple[Messages, Reply]] = {}
        """For each place among the messages, the latest reply there, with copies of the messages up to it."""

    def offer(self, schemas: list[dict[str, Any]]) -> CallReader:
        """Show these tools in every prompt, in a form whose calls the returned reader can read."""
        self.problem = replace(self.problem, row=self.problem.row | {"tools": schemas})
        probe = None if self._plain else self.encoder.probe(self.problem)
        reader = call_reader(self.encoder.tokenizer, probe, self._declared_stop_ids)
        self.encoder = replace(self.encoder, tools_as_text=reader.needs_text_form)
        return reader

    def context(self, messages: Messages) -> tuple[str, list[int]]:
        """The text and ids that ask for the next reply, or for the rest of a final assistant message."""
        for message in messages:
            # A workflow's own image is read once, as it is now. One beside the content is refused.
            content = message.get("content")
            if is_image(content):
                message["content"] = content = [content]
            if isinstance(content, list | tuple) or not message.keys().isdisjoint(MEDIA_FIELDS):
                message["content"] = checked_messages([message], self.problem.where)[0]["content"]
        if reply := self._continued(messages):
            text, ids = self._continuation(reply, text_in(messages[-1]).removeprefix(reply.content))
        else:
            text = self._prompt_text(messages)
            ids = self.tokens_of(text, messages, self._plain)
        self._prompt_lengths[text] = len(ids)
        return text, ids

    def record(self, messages: Messages, context: str, tokens: list[int], text: str) -> Messages:
        """Note a reply, and return the messages with it: as a new one, or as the rest of a final assistant message."""
        start = self._prompt_lengths[context]
        text = text.removeprefix(reasoning_opener(self.encoder.tokenizer, tokens[:start], messages))
        earlier = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        prefill = "" if earlier is messages else text_in(messages[-1])
        if reply := self._continued(messages):  # Its two parts are one reply.
            context, start, prefill = reply.context, reply.start, reply.prefill
            text = reply.text + text_in(messages[-1]).removeprefix(reply.content) + text
        if prefill or self._plain:
            message = {"role": "assistant", "content": prefill + text}
        else:
            opener = reasoning_opener(self.encoder.tokenizer, tokens[:start])
            message = {"role": "assistant", **self._fields_of(with_opener(text, opener), opener, tokens[start:])}
        reply = Reply(context, tokens, start, prefill, text, len(earlier), message, message["content"])
        self.replies.append(reply)
        self._latest[len(earlier)] = [dict(other) for other in (*earlier, message)], reply
        return [*earlier, message]

    def calls_in_latest(self, reader: CallReader) -> dict[str, Any] | None:
        """The message fields of the latest reply, if it makes calls. A malformed call is a `ValueError`."""
        reply = self.replies[-1]
        prompt, ids = reply.tokens[: reply.start], reply.tokens[reply.start :]
        opener = "" if reply.prefill else reasoning_opener(self.encoder.tokenizer, prompt)
        text = reply.prefill + decode_reply(self.encoder.tokenizer, self._without_stop(ids), opener)
        fields = reader.read(prompt, ids, text, self.problem.row["tools"])
        if not fields:
            return None
        if self._plain:
            return fields | {"content": fields["content"].removeprefix(opener)}
        return fields | self._fields_of(fields["content"], opener, ids)

    def _fields_of(self, text: str, opener: str, ids: list[int]) -> dict[str, Any]:
        """A sampled text as a message's content. Reasoning that the model marked in a way of its own is a field."""
        marks, rest = split_leading_marks(text)
        if opener and not is_reasoning(marks):  # The model closed at once what the prompt opened.
            return {"content": rest}
        form = self.encoder.probe(self.problem).reasoning
        if not (form and form.field) or "<think>" in form.opening + self.encoder.tokenizer.decode(ids):
            return {"content": text}
        text = with_think_tags(text).removeprefix("</think>")
        split = leading_reasoning(text, "<think>")
        return {"content": split.answer, form.field: split.reasoning} if split else {"content": text}

    def _continued(self, messages: Messages) -> Reply | None:
        """The reply that the messages end on, if nothing has changed but that text was added to it."""
        if len(messages) - 1 not in self._latest:
            return None
        seen, reply = self._latest[len(messages) - 1]
        content = messages[-1].get("content")
        is_same = [*messages[:-1], messages[-1] | {"content": reply.content}] == seen
        return reply if is_same and isinstance(content, str) and content.startswith(reply.content) else None

    def _continuation(self, reply: Reply, added: str) -> tuple[str, list[int]]:
        """A reply's own ids, and those of what was added. A template would close its reasoning, or put one before."""
        tokenizer = self.encoder.tokenizer
        tokens = self._without_stop(reply.tokens)
        text = reply.context + tokenizer.decode(tokens[reply.start :]) + added
        # The last token may hold more than the stop string at which the reply's text ends.
        excess = decode_reply(tokenizer, tokens[reply.start :]).removeprefix(reply.text)
        return text, tokens + continuing_ids(tokenizer, added.removeprefix(excess))

    def _prompt_text(self, messages: Messages) -> str:
        if not self._plain:
            return self.encoder.prompt_text(messages, self.problem)
        if images_in(messages):
            raise InputError(f"{self.problem.where}: {IMAGES_NEED_TEMPLATE}")
        # What opens the episode is a prompt as the user rendered it. Later observations and results are text.
        roles = [message["role"] for message in messages]
        first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
        messages = messages[:first_reply] + [
            message if message["role"] == "assistant" else escaped(self.encoder.tokenizer, message)
            for message in messages[first_reply:]
        ]
        if system := self.problem.system_prompt or self.encoder.data.system_prompt:
            messages = [{"role": "system", "content": system}, *messages]
        if isinstance(tools := self.problem.row.get("tools"), list):
            messages = with_tools_described(messages, tools)
        text = ""
        previous_role = None
        for message in with_calls_as_text(messages):
            if previous_role and message["role"] != "assistant":
                text += "\n" if previous_role == "assistant" else "\n\n"
            text += message["content"]
            previous_role = message["role"]
        return text
