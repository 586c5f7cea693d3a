"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ding_llm.data.chat.template import Messages

from .chat import (
    Body,
    ChatReply,
    ChatRequest,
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

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"}
_UNSUPPORTED = {
    "functions": "Send them as `tools`.",
    "audio": "The model writes only text.",
    "web_search_options": "Give the model a tool that searches.",
    "top_logprobs": "Only the log-prob of each sampled token is known.",
}


class _ImageUrl(Json):
    url: str = ""


class _Part(Json):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: _ImageUrl = _ImageUrl()


class _Function(Json, extra="allow"):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


class _Tool(Json):
    type: Literal["function"] = "function"
    function: _Function


class _CalledFunction(Json):
    name: str
    arguments: str | dict[str, Any] = ""

    def parsed_arguments(self) -> Any:
        with suppress(TypeError, ValueError, RecursionError):
            return json.loads(self.arguments or "{}")  # type: ignore[arg-type]
        return self.arguments


class _Call(Json):
    id: str
    function: _CalledFunction


class _Message(Json):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], TextAsPart] = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""


class _AllowedTools(Json):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ToolChoice(Json):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class _Schema(Json):
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")


class _ResponseFormat(Json):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema = Field(default_factory=_Schema)


class _StreamOptions(Json):
    include_usage: bool = False


_WordAsType = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)


class ChatCompletionBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, _WordAsType] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: StopList = Field(default_factory=list)
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = Field(default_factory=_ResponseFormat)
    reasoning_effort: str | None = None
    logprobs: bool = False
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None
    top_logprobs: int = 0
    # These are vLLM's additions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False

    def request(self) -> ChatRequest:
        for name, advice in _UNSUPPORTED.items():
            if getattr(self, name):
                raise Refusal(f"`{name}` is not supported. {advice}", code="unsupported_parameter")
        tools, choice = self.tools, self.tool_choice
        mode: Any = "required" if choice.type in ("function", "allowed_tools") else choice.type
        if choice.allowed_tools:
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            tools, mode = [tool for tool in tools if tool.function.name in allowed], choice.allowed_tools.mode
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        wants_json = self.response_format.type != "text"
        return ChatRequest(
            self._template_messages(),
            [tool_schema(tool.function.model_dump(exclude={"strict"})) for tool in tools],
            tool_choice=mode,
            required_tool=choice.function.name if choice.function else None,
            parallel_calls=self.parallel_tool_calls,
            continues=self.continue_final_message and self.messages[-1].role == "assistant",
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            sampling=self.model_dump(include=_SAMPLING) | {"logit_bias": self.logit_bias or None},
            template_variables=effort | self.chat_template_kwargs,
            json_schema=self.response_format.json_schema.definition if wants_json else None,
            wants_logprobs=self.logprobs,
        )

    def response(self, reply_id: str, prompt_tokens: int, replies: Sequence[ChatReply]) -> dict[str, Any]:
        choices = []
        for index, reply in enumerate(replies):
            message: dict[str, Any] = {"role": "assistant", "content": reply.content, "refusal": None}
            if reply.reasoning:
                message |= _reasoning(reply.reasoning)
            if reply.calls:
                message |= {"content": reply.content or None, "tool_calls": _calls(reply)}
            choices.append({"index": index, "message": message} | self._ending(reply))
        return self._head(reply_id, "chat.completion") | {"choices": choices, "usage": _usage(prompt_tokens, replies)}

    def opening_events(self, reply_id: str, prompt_tokens: int) -> Iterator[str]:
        for index in range(self.n):
            yield self._chunk(reply_id, index, {"role": "assistant", "content": ""})

    def events(self, reply_id: str, prompt_tokens: int, replies: Sequence[ChatReply]) -> Iterator[str]:
        for index, reply in enumerate(replies):
            for line in reply.reasoning.splitlines(keepends=True):
                yield self._chunk(reply_id, index, _reasoning(line))
            for line in reply.content.splitlines(keepends=True):
                yield self._chunk(reply_id, index, {"content": line})
            for number, call in enumerate(_calls(reply)):
                yield self._chunk(reply_id, index, {"tool_calls": [{"index": number} | call]})
            yield self._chunk(reply_id, index, {}, **self._ending(reply))
        if self.stream_options.include_usage:
            usage = _usage(prompt_tokens, replies)
            yield event(self._head(reply_id, "chat.completion.chunk") | {"choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    @staticmethod
    def error(refusal: Refusal) -> dict[str, Any]:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}

    def _template_messages(self) -> Messages:
        messages: Messages = []
        for message in self.messages:
            if message.role == "assistant":
                text = "".join(part.text for part in message.content)
                calls = [(call.id, call.function.name, call.function.parsed_arguments()) for call in message.tool_calls]
                messages.append(assistant_message(text, message.reasoning_content or message.reasoning, calls))
                continue
            content = content_of(
                part.text if part.type == "text" else image_of(part.image_url.url) for part in message.content
            )
            if message.role == "tool":
                messages.append(tool_message(message.tool_call_id, content, messages))
            elif message.role == "user":
                messages.append({"role": "user", "content": content})
            elif not isinstance(content, str):
                raise Refusal("A system message holds only text. Put the image into a user message.")
            elif messages and messages[-1]["role"] == "system":  # Most templates take only one.
                messages[-1]["content"] += "\n\n" + content
            else:
                messages.append({"role": "system", "content": content})
        return messages

    def _head(self, reply_id: str, kind: str) -> dict[str, Any]:
        return {"id": f"chatcmpl-{reply_id}", "object": kind, "created": int(time.time()), "model": self.model}

    def _chunk(self, reply_id: str, index: int, delta: dict[str, Any], **ending: Any) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None} | ending
        return event(self._head(reply_id, "chat.completion.chunk") | {"choices": [choice]})

    def _ending(self, reply: ChatReply) -> dict[str, Any]:
        tokens: list[dict[str, Any]] = [
            {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": []} for token, logprob in reply.logprobs
        ]
        logprobs = {"content": tokens, "refusal": None} if self.logprobs else None
        return {"finish_reason": reply.finish_reason, "logprobs": logprobs}


def _reasoning(text: str) -> dict[str, str]:
    """OpenAI has no field for it, and clients read one of these two."""
    return {"reasoning_content": text, "reasoning": text}


def _calls(reply: ChatReply) -> list[dict[str, Any]]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in reply.calls
    ]


def _usage(prompt_tokens: int, replies: Sequence[ChatReply]) -> dict[str, Any]:
    completion_tokens = sum(reply.tokens for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)},
    }
