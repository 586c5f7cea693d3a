"""A call to the endpoint and its replies, in one form for both APIs."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ding_llm.data.chat.messages import Content
from ding_llm.data.chat.template import Messages
from ding_llm.data.image_values import to_image
from ding_llm.data.images import Image

MODEL_NAME = "policy"
UNTRAINED_SUFFIX = ":no-train"

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
StopList = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=32),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
TextAsPart = BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value)


class Refusal(Exception):
    """Is sent to the agent as an error in the form of its API."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ContextFull(Refusal):
    """Agents tell this error by its wording, and then shorten their history."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} "
            "tokens. Shorten them.",
            code="context_length_exceeded",
        )
        self.tokens = tokens
        self.limit = limit


class HistoryMissing(Refusal):
    """Anthropic's clients answer this error by sending the whole conversation again."""

    def __init__(self) -> None:
        super().__init__("This endpoint holds no threads. Send the whole conversation in `messages`.", 404)


@dataclass
class ChatRequest:
    messages: Messages
    """In the form that chat templates take."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    parallel_calls: bool = True
    continues: bool = False
    """The model is to go on with the last message, which is the assistant's."""
    n: int = 1
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)
    """The agent's own temperature and the like, which count only with `rollout.agent_sampling`."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    json_schema: dict[str, Any] | None = None
    """What the reply is to conform to. Empty: any JSON object."""
    wants_logprobs: bool = False
    trained: bool = True


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class ChatReply:
    content: str
    reasoning: str
    calls: list[ToolCall]
    finish_reason: str
    """`stop`, `length` or `tool_calls`."""
    stop_string: str | None
    """That of the agent's stop strings which ended the reply, and which `content` leaves out."""
    tokens: int
    reasoning_tokens: int
    logprobs: list[tuple[str, float]]
    has_malformed_call: bool
    completion: str
    """The whole message as rewards get it, with any start that the model was given."""


class Json(BaseModel):
    """An object in a request. Clients send null for what they leave unset, and fields that mean nothing here."""

    model_config = ConfigDict(frozen=True)  # Or each default would be copied for each message.

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class Body(Json):
    """The body of a call in one API. It also writes the answer, as it knows what was asked for."""

    model: str = MODEL_NAME
    stream: bool = False

    def request(self) -> ChatRequest:
        raise NotImplementedError

    def response(self, reply_id: str, prompt_tokens: int, replies: Sequence[ChatReply]) -> dict[str, Any]:
        raise NotImplementedError

    def opening_events(self, reply_id: str, prompt_tokens: int) -> Iterator[str]:
        """The events of a stream that are sent before the model has replied."""
        raise NotImplementedError

    def events(self, reply_id: str, prompt_tokens: int, replies: Sequence[ChatReply]) -> Iterator[str]:
        raise NotImplementedError

    @staticmethod
    def error(refusal: Refusal) -> dict[str, Any]:
        raise NotImplementedError


def event(data: dict[str, Any], name: str | None = None) -> str:
    """One server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def tool_schema(function: dict[str, Any]) -> dict[str, Any]:
    """A tool in the form that templates take. Some of them need its `properties`."""
    parameters = dict(function["parameters"])
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    return {"type": "function", "function": function | {"parameters": parameters}}


def image_of(url: str) -> Image:
    if not url.startswith("data:"):  # A path or URL would have the endpoint read what the agent may not.
        raise Refusal("An image has to be in the request itself, as base64.")
    return to_image(url, "An image of the request")


def content_of(pieces: Iterable[str | Image]) -> Content:
    """A message's content. Each of several texts begins a line."""
    parts: list[dict[str, Any]] = []
    for piece in pieces:
        if isinstance(piece, Image):
            parts.append({"type": "image", "image": piece})
        elif parts and "text" in parts[-1]:
            parts[-1]["text"] += "\n" + piece
        else:
            parts.append({"type": "text", "text": piece})
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def assistant_message(content: str, reasoning: str, calls: Sequence[tuple[str, str, Any]]) -> dict[str, Any]:
    """Each call is an id, a name and arguments."""
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": _short_id(call_id), "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in calls
        ]
    return message


def tool_message(call_id: str, content: Content, earlier: Messages) -> dict[str, Any]:
    """A call's result. Templates want the tool's name in it, which neither API sends."""
    short_id = _short_id(call_id)
    calls = (call for message in reversed(earlier) for call in message.get("tool_calls", ()))
    name = next((call["function"]["name"] for call in calls if call["id"] == short_id), None)
    if name is None:
        raise Refusal(f"A tool result answers the call {call_id!r:.60}, which no earlier assistant message makes.")
    return {"role": "tool", "tool_call_id": short_id, "name": name, "content": content}


def _short_id(call_id: str) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
