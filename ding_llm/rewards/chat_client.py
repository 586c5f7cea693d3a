"""Asks a server that speaks OpenAI's chat completions."""

import asyncio
import json
import re
import threading
import time
import urllib.request
from collections.abc import Mapping
from concurrent.futures import Future
from email.message import Message
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from ding_llm.errors import InputError
from ding_llm.scrub import HIDDEN, remember, scrub

_MAX_RESPONSE_BYTES = 2**24
# A shorter key is a local server's placeholder, such as "x", which any text may hold.
_SHORTEST_SECRET = 6
_HEADER_TEXT = re.compile(r"[!-~]*")


class JudgeError(RuntimeError):
    """The judge gave no verdict. If its server refused, the error has the response's status and headers."""

    def __init__(self, message: str, status_code: int | None = None, headers: Message | None = None) -> None:
        super().__init__(scrub(message))
        self.status_code = status_code
        self.headers = headers


class _NoAnswerError(JudgeError):
    """The connection failed, broke or timed out."""


def is_transient(error: BaseException | None) -> bool:
    """Whether a judge's request failed through its server or the network, and may work if it is sent again."""
    if not isinstance(error, JudgeError):
        return False
    status = error.status_code or 0
    return isinstance(error, _NoAnswerError) or status == HTTPStatus.REQUEST_TIMEOUT or 500 <= status < 600


class ChatClient:
    """Sends each request, and the key, to one URL and nowhere else. `fields` are those of the request's body."""

    def __init__(self, url: str, api_key: str | None, timeout_s: float, fields: Mapping[str, Any]) -> None:
        self._key = (api_key or "").strip()
        remember(self._key)
        if not _HEADER_TEXT.fullmatch(self._key):
            raise InputError("The judge's api_key has a space or a character that no header can hold. Correct it.")
        self._url = _completions_url(url)
        self._timeout_s = timeout_s
        self._fields = dict(fields)

    async def ask(self, messages: list[dict[str, Any]]) -> str:
        """The text of the model's answer, if that is whole."""
        body = json.dumps({**self._fields, "messages": messages}).encode()
        answer: Future[str] = Future()

        def work() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(self._exchange(body))
                except Exception as error:
                    answer.set_exception(error)

        # An executor's size would be a second limit, and Python's exit would wait for its threads.
        threading.Thread(target=work, name="judge-request", daemon=True).start()
        return await asyncio.wrap_future(answer)

    def _exchange(self, body: bytes) -> str:
        headers = {"Content-Type": "application/json", "User-Agent": "ding-llm"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        who = f"The judge at {self._url.partition('?')[0]}"
        deadline = time.monotonic() + self._timeout_s
        try:
            request = urllib.request.Request(self._url, body, headers)
            with _opener(request.type).open(request, timeout=self._timeout_s) as response:
                text = _read(response, deadline)
        except (OSError, HTTPException) as error:
            fix = "Check its url and its server, or raise its timeout_s."
            raise _NoAnswerError(f"{who} gave no answer: {self._excerpt(str(error))}. {fix}") from None
        if response.status != 200:
            fix = " Redirects are not followed: give the final url." if 300 <= response.status < 400 else ""
            message = f"{who} answered {response.status}: {self._excerpt(text)}{fix}"
            raise JudgeError(message, response.status, response.headers)
        try:
            choice = json.loads(text)["choices"][0]
            content = choice["message"]["content"]
        except (ValueError, LookupError, TypeError):
            raise JudgeError(f"{who} sent no chat completion: {self._excerpt(text)}") from None
        if choice.get("finish_reason") in ("length", "content_filter"):  # "1" may be the start of "10".
            raise JudgeError(f"{who} was cut off ({choice['finish_reason']}). Allow it more tokens in extra_body.")
        if not isinstance(content, str):
            raise JudgeError(f"{who} answered without text: {self._excerpt(text)}")
        return self._without_key(content)

    def _without_key(self, text: str) -> str:
        """A server may quote the key, and a collector's `scrub` has not seen it."""
        if len(self._key) < _SHORTEST_SECRET:
            return text
        for spelling in (self._key, json.dumps(self._key)[1:-1].replace("/", "\\/")):
            text = text.replace(spelling, HIDDEN)
        return text

    def _excerpt(self, text: str) -> str:
        return " ".join(self._without_key(text).split())[:300]


def _completions_url(url: str) -> str:
    """The endpoint under a base URL, which may be that endpoint already."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or not _HEADER_TEXT.fullmatch(url):
        raise InputError("The judge needs the `url` of an OpenAI-compatible server, such as http://localhost:8000/v1.")
    if "@" in parts.netloc:
        raise InputError("The judge's url holds a user or a password. Give the key as `api_key`.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=f"{path}/chat/completions", fragment="").geturl()


def _opener(scheme: str) -> urllib.request.OpenerDirector:
    """An opener that follows no redirect, and uses a proxy only for https, where the proxy cannot read the key."""
    opener = urllib.request.OpenerDirector()
    if scheme == "https":
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
    else:
        opener.add_handler(urllib.request.HTTPHandler())
    return opener


def _read(response: HTTPResponse, deadline: float) -> str:
    """The body. A socket's timeout alone would never end one that trickles."""
    body = bytearray()
    while chunk := response.read1(2**16):
        body += chunk
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        if len(body) > _MAX_RESPONSE_BYTES:
            raise JudgeError(f"The judge's response is larger than {_MAX_RESPONSE_BYTES >> 20} MB. Check its url.")
    return body.decode(errors="replace")
