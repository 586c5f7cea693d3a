"""Anthropic's messages."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from ding_llm.data.chat.messages import Content
from ding_llm.data.chat.template import Messages

from .chat import (
    Body,
    ChatReply,
    ChatRequest,
    ContextFull,
    HistoryMissing,
    Json,
    Refusal,
    StopList,
    TextAsPart,
    ToolName,
    assistant_message,
    content_of,
    event,
    image_of,
    tool_message,
    tool_schema,
)

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_SIGNATURE = "unsigned"  # Clients expect one, and send it back.


class _Source(Json):
    type: Literal["base64"]
    media_type: str
    data: str


class _Text(Json):
    type: Literal["text"]
    text: str


class _Image(Json):
    type: Literal["image"]
    source: _Source


class _Thinking(Json):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Json):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Json):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Text | _Image, Field(discriminator="type")]], TextAsPart] = Field(
        default_factory=list
    )
    is_error: bool = False


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Json):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], TextAsPart]


class _Tool(Json):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(alias="input_schema")


class _ToolChoice(Json):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Json):
    type: str = "disabled"
    budget_tokens: int | None = None


class _Format(Json):
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Json):
    format: _Format | None = None


class _Thread(Json):
    type: Literal["create", "continue"] = "create"


class MessagesBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Annotated[list[_Text], TextAsPart] = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: StopList = Field(default_factory=list)
    thinking: _ThinkingConfig = _ThinkingConfig()
    output_config: _OutputConfig = _OutputConfig()
    thread: _Thread = _Thread()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    def request(self) -> ChatRequest:
        if self.thread.type == "continue":  # It has only the new messages.
            raise HistoryMissing
        messages = self._template_messages()
        choice, reply_format = self.tool_choice, self.output_config.format
        budget = {"thinking_tokens": self.thinking.budget_tokens}
        return ChatRequest(
            messages,
            [tool_schema(tool.model_dump(exclude={"type"})) for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=choice.name,
            parallel_calls=not choice.disable_parallel_tool_use,
            continues=self.messages[-1].role == "assistant",
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            sampling=self.model_dump(include={"temperature", "top_p", "top_k"}) | budget,
            json_schema=reply_format.definition if reply_format else None,
        )

    def response(self, reply_id: str, prompt_tokens: int, replies: Sequence[ChatReply]) -> dict[str, Any]:
        (reply,) = replies
        usage = {"input_tokens": prompt_tokens, "output_tokens": reply.tokens}
        return self._empty(reply_id, prompt_tokens) | _ending(reply) | {"content": self._blocks(reply), "usage": usage}

    def opening_events(self, reply_id: str, prompt_tokens: int) -> Iterator[str]:
        yield _event("message_start", message=self._empty(reply_id, prompt_tokens))

    def events(self, reply_id: str, prompt_tokens: int, replies: Sequence[ChatReply]) -> Iterator[str]:
        (reply,) = replies
        for index, block in enumerate(self._blocks(reply)):
            start, deltas = _in_pieces(block)
            yield _event("content_block_start", index=index, content_block=start)
            for delta in deltas:
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=_ending(reply), usage={"output_tokens": reply.tokens})
        yield _event("message_stop")

    @staticmethod
    def error(refusal: Refusal) -> dict[str, Any]:
        message = str(refusal)
        if isinstance(refusal, ContextFull):
            message = f"prompt is too long: {refusal.tokens} tokens > {refusal.limit - 1} maximum"
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        details = {"details": {"error_code": "thread_not_found"}} if isinstance(refusal, HistoryMissing) else {}
        return {"type": "error", "error": {"type": kind, "message": message} | details}

    def _template_messages(self) -> Messages:
        system = _content(self.system)
        messages: Messages = [{"role": "system", "content": system}] if system else []
        # In this API, messages of one role in a row are one turn.
        for role, turn in groupby(self.messages, lambda message: message.role):
            blocks = [block for message in turn for block in message.content]
            if role == "assistant":
                text = "".join(block.text for block in blocks if isinstance(block, _Text))
                reasoning = "".join(block.thinking for block in blocks if isinstance(block, _Thinking))
                calls = [(block.id, block.name, block.input) for block in blocks if isinstance(block, _ToolUse)]
                messages.append(assistant_message(text, reasoning, calls))
                continue
            results = [block for block in blocks if isinstance(block, _ToolResult)]
            for result in results:
                notice = [_Text(type="text", text="The call failed.")] if result.is_error else []
                messages.append(tool_message(result.tool_use_id, _content([*notice, *result.content]), messages))
            content = _content([block for block in blocks if isinstance(block, _Text | _Image)])
            if content or not results:
                messages.append({"role": role, "content": content})
        return messages

    def _empty(self, reply_id: str, prompt_tokens: int) -> dict[str, Any]:
        return {
            "id": f"msg_{reply_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }

    def _blocks(self, reply: ChatReply) -> list[dict[str, Any]]:
        blocks: list[dict[str, Any]] = []
        # An agent that has not asked for thinking takes the first block for the text.
        if reply.reasoning and self.thinking.type != "disabled":
            blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if reply.content or not reply.calls:
            blocks.append({"type": "text", "text": reply.content})
        for call in reply.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return blocks


def _content(blocks: Sequence[_Text | _Image]) -> Content:
    return content_of(
        block.text
        if isinstance(block, _Text)
        else image_of(f"data:{block.source.media_type};base64,{block.source.data}")
        for block in blocks
    )


def _ending(reply: ChatReply) -> dict[str, Any]:
    reason = "stop_sequence" if reply.stop_string else _STOP_REASONS[reply.finish_reason]
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _in_pieces(block: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """A block as a stream has it: empty, and the deltas that fill it."""
    kind = block["type"]
    if kind == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    deltas = [{"type": f"{kind}_delta", kind: line} for line in block[kind].splitlines(keepends=True)]
    if kind == "text":
        return block | {"text": ""}, deltas
    return block | {"thinking": "", "signature": ""}, [*deltas, {"type": "signature_delta", "signature": _SIGNATURE}]


def _event(name: str, **fields: Any) -> str:
    return event({"type": name, **fields}, name)
