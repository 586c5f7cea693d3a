"""A session on an OpenEnv server. This file needs the extra `openenv`."""

from typing import Any

import httpx
from openenv.core import GenericEnvClient

from ding_llm.scrub import scrubbed


class OpenEnvClient(GenericEnvClient):
    """OpenEnv's own client, for one episode. Use it in `async with`."""

    def __init__(self, url: str, headers: dict[str, str] | None = None) -> None:
        scrubbed({"args": {"url": url, "headers": headers}})  # From here on, logs hide their secrets.
        # Episodes have their own time limits, and a server whose step blocks its loop answers no ping.
        super().__init__(
            url, connect_timeout_s=None, message_timeout_s=None, websocket_ping_timeout_s=None, headers=headers
        )
        self.url = url.rstrip("/")
        self.headers = headers

    def action_schema(self) -> dict[str, Any]:
        response = httpx.get(f"{self.url}/schema", headers=self.headers, timeout=None)
        schema: dict[str, Any] = response.raise_for_status().json()["action"]
        return schema

    async def _ensure_connected(self) -> None:
        """Do nothing. The base class would connect again unasked, and go on in an environment that was never reset."""
