"""The HTTP server on loopback that agents call. A process has one, and each episode has its own key to it."""

import asyncio
import hmac
import itertools
import re
import resource
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from ding_llm._core.failures import describe
from ding_llm.errors import InputError

from .anthropic_api import MessagesBody
from .chat import MODEL_NAME, UNTRAINED_SUFFIX, Body, ChatRequest, Refusal, event
from .key_watch import KeyWatch
from .openai_api import ChatCompletionBody
from .session import AgentSession, Call, finished_key

MAX_REQUEST_BYTES = 32 * 2**20
_KEEP_ALIVE_S = 1.0
_OPEN_FILES = 65536
_BODIES: dict[str, type[Body]] = {
    "/chat/completions": ChatCompletionBody,
    "/messages": MessagesBody,
    "/messages/count_tokens": MessagesBody,
}


class Endpoint:
    def __init__(self) -> None:
        self.url = ""
        self.key_watch = KeyWatch()
        self._sessions: dict[str, AgentSession] = {}
        self._secret = secrets.token_bytes(32)
        self._numbers = itertools.count()

    @staticmethod
    async def running() -> "Endpoint":
        """That of this event loop. It stays, so that a client's base URL holds for the whole run."""
        return await asyncio.shield(_starting(asyncio.get_running_loop()))

    async def start(self) -> "Endpoint":
        # Each agent takes several, and many systems allow only 1,024 unless asked.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, _OPEN_FILES)), most))
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A client that leaves cancels its call.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        return self

    @contextmanager
    def serving(self, session: AgentSession) -> Iterator[str]:
        """Give a session a key for this block, and close it afterwards."""
        key = self._key(str(next(self._numbers)))
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]
            session.close()

    def _key(self, number: str) -> str:
        """It is signed, so that a finished episode's is told from a wrong one without a list of all there were."""
        return f"sk-ding-{number}-{hmac.digest(self._secret, number.encode(), 'sha256').hex()[:32]}"

    def _session_of(self, request: web.Request) -> AgentSession:
        key = self._key_in(request)
        self.key_watch.check(key, (request.get_extra_info("peername"), request.get_extra_info("sockname")))
        if key not in self._sessions:
            raise finished_key()
        return self._sessions[key]

    def _key_in(self, request: web.Request) -> str:
        """The key of a running episode, or else of a finished one."""
        keys = [request.headers.get("x-api-key", ""), request.headers.get("Authorization", "").partition(" ")[2]]
        for key in keys:
            if key in self._sessions:
                return key
        for key in keys:
            match = re.fullmatch(r"sk-ding-([0-9]+)-[0-9a-f]+", key)
            if match and hmac.compare_digest(key, self._key(match[1])):
                return key
        raise Refusal("Wrong API key. Use the one that the agent is given for its episode.", 401, "invalid_api_key")

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # OpenAI's clients expect /v1 in the base URL, and Anthropic's add it. One URL serves both.
        path = re.sub("^(/+v1)*", "", request.path).rstrip("/")
        api = _BODIES.get(path, MessagesBody if "anthropic-version" in request.headers else ChatCompletionBody)
        session = None
        try:
            session = self._session_of(request)
            session.has_called.set()
            return await _answer(request, path, session)
        except ConnectionError:  # The client has left.
            return web.Response(status=499)
        except Exception as error:
            refusal = _as_refusal(error, session)
            response = _json_response(api.error(refusal), refusal.status)
            response.headers["x-should-retry"] = "false"
            return response


@cache
def _starting(loop: asyncio.AbstractEventLoop) -> asyncio.Task[Endpoint]:
    return loop.create_task(Endpoint().start())


async def _answer(request: web.Request, path: str, session: AgentSession) -> web.StreamResponse:
    if (request.method, path) == ("GET", "/models"):
        return _json_response(_models())
    if request.method != "POST" or path not in _BODIES:
        raise Refusal(
            f"There is no {request.method} {request.path:.80}. This endpoint serves OpenAI's chat completions and "
            "Anthropic's messages. Set the agent to use either, as openai-agents does with OpenAIChatCompletionsModel.",
            404,
        )
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, request.content_length or 0)
    body = _BODIES[path].model_validate_json(await request.read())
    chat = body.request()
    if path == "/messages/count_tokens":
        return _json_response({"input_tokens": len(session.prompt(chat).ids)})
    _apply_training_mark(request, body, chat)
    call = session.accept(chat)
    if body.stream:
        return await _stream(request, body, session, call)
    samples = await session.sample(call)
    replies = [sample.reply for sample in samples]
    response = _json_response(body.response(secrets.token_hex(12), len(call.prompt.ids), replies))
    await response.prepare(request)
    await response.write_eof()
    session.record(call, samples)
    return response


async def _stream(request: web.Request, body: Body, session: AgentSession, call: Call) -> web.StreamResponse:
    """Open the stream at once and keep it alive. Send the reply when it is whole, as only then can it be read."""
    reply_id, prompt_tokens = secrets.token_hex(12), len(call.prompt.ids)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    response.force_close()
    await response.prepare(request)
    await response.write("".join(body.opening_events(reply_id, prompt_tokens)).encode())
    sampling = asyncio.create_task(session.sample(call))
    try:
        while not (await asyncio.wait([sampling], timeout=_KEEP_ALIVE_S))[0]:
            await response.write(b": sampling\n\n")
    finally:
        sampling.cancel()
    try:
        samples = sampling.result()
    except Exception as error:
        await response.write_eof(event(body.error(_as_refusal(error, session)), "error").encode())
        return response
    replies = [sample.reply for sample in samples]
    await response.write_eof("".join(body.events(reply_id, prompt_tokens, replies)).encode())
    session.record(call, samples)
    return response


def _json_response(content: Any, status: int = 200) -> web.Response:
    response = web.json_response(content, status=status)
    response.force_close()  # `KeyWatch` needs a connection for each call.
    return response


def _apply_training_mark(request: web.Request, body: Body, chat: ChatRequest) -> None:
    mark = request.headers.get("X-Train", "true").lower()
    if mark not in ("true", "false"):
        raise Refusal(f"The header X-Train is `true` or `false`, not {mark!r:.20}.")
    chat.trained = mark == "true" and not body.model.endswith(UNTRAINED_SUFFIX)


def _as_refusal(error: Exception, session: AgentSession | None) -> Refusal:
    """What to tell the agent of an error. Its session counts it."""
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, ValidationError):
        mistake = error.errors()[0]
        refusal = Refusal(f"{'.'.join(map(str, mistake['loc'])) or 'The request'}: {mistake['msg']:.300}.")
    elif isinstance(error, InputError):
        refusal = Refusal(str(error))
    elif isinstance(error, web.HTTPRequestEntityTooLarge):
        refusal = Refusal(f"A request may have {MAX_REQUEST_BYTES // 2**20} MB. Send less.", 413, "request_too_large")
    else:
        refusal = Refusal(f"The endpoint failed: {describe(error)}", 500)
        if session:
            session.fail(error)
    if session:
        session.count_refusal(refusal)
    return refusal


def _models() -> dict[str, Any]:
    """A list with the fields of both APIs."""
    model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "ding-llm"}
    model |= {"type": "model", "display_name": MODEL_NAME, "created_at": "1970-01-01T00:00:00Z"}
    return {"object": "list", "data": [model], "has_more": False, "first_id": MODEL_NAME, "last_id": MODEL_NAME}
