"""Lets only those into the studio who have the token of its printed URL, as Jupyter does."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_REFUSAL = "Open the studio by the URL that `ding-llm studio` printed, with its token."


class TokenGate:
    """Guards every route and the websocket. A request that brings the token gets a cookie for the later ones."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token = app, token
        self._cookie = f"ding-llm-studio-{port}"  # Browsers share cookies between ports.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.append("set-cookie", f"{self._cookie}={self._token}; Path=/; HttpOnly; SameSite=Lax")
                headers["referrer-policy"] = "same-origin"
            await send(message)

        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)
        if self._is_token(request.query_params.get("token")):
            await self._app(scope, receive, send_with_cookie)
        elif self._is_token(request.cookies.get(self._cookie)):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # Before the handshake, that is a 403.
        else:
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)

    def _is_token(self, text: str | None) -> bool:
        return text is not None and secrets.compare_digest(text.encode(errors="replace"), self._token.encode())
