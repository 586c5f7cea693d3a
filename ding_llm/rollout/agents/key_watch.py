"""Stops the run if an agent uses another episode's key, as happens when it puts its own into a global.

A call counts for the episode of its key. It was made by the episode in whose context its socket was opened, as the
endpoint serves only one call on a connection. Tasks inherit that context, but programs and plain threads do not.
"""

import os
import socket
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ding_llm._core.call_hook import report_calls
from ding_llm.errors import InputError
from ding_llm.rollout.episodes.runner import EpisodeRunner

_FIX = (
    "Episodes run at once, so a key in a global, such as os.environ, openai.api_key or a framework's default client, "
    "gives one episode's calls to another. Build a client in each episode from run.base_url and run.api_key, and give "
    "a program env=run.environment. An agent that needs globals can run as a program of its own, with agent_command."
)
_KEPT_SOCKETS = 1024


class _Sockets:
    """The latest that were opened in some context. Any thread may add one."""

    def __init__(self) -> None:
        self._references: deque[weakref.ref[socket.socket]] = deque(maxlen=_KEPT_SOCKETS)

    def add(self, opened: socket.socket) -> None:
        self._references.appendleft(weakref.ref(opened))

    def has(self, ends: tuple[Any, Any]) -> bool:
        """Both ends count, as connections to different servers may go out from the same port."""
        for reference in list(self._references):
            with suppress(OSError):  # It is closed, or not connected.
                if (opened := reference()) and (opened.getsockname(), opened.getpeername()) == ends:
                    return True
        return False


@dataclass
class _Holder:
    """The episode that a key was given to."""

    runner: EpisodeRunner
    sockets: _Sockets
    has_called: bool = False


_of_no_episode = _Sockets()
_of_this_context = ContextVar("sockets", default=_of_no_episode)


class KeyWatch:
    """Runs on the endpoint's event loop."""

    def __init__(self) -> None:
        self._holders: dict[str, _Holder] = {}
        self._calls_from_threads = 0

    @contextmanager
    def held(self, key: str, runner: EpisodeRunner, must_call: bool) -> Iterator[None]:
        """Run the agent of this key in this block.

        `must_call`: if it returns without a call, take it that those of plain threads were its own.
        """
        holder = self._holders[key] = _Holder(runner, _Sockets())
        token = _of_this_context.set(holder.sockets)
        calls_before = self._calls_from_threads
        try:
            yield
            if must_call and not holder.has_called and self._calls_from_threads > calls_before:
                raise self._stop(
                    "An agent returned though no call had its key, while threads made calls with other keys. If it "
                    "meant to skip its problem, let it raise an error."
                )
        finally:
            _of_this_context.reset(token)
            del self._holders[key]

    def check(self, key: str, ends: tuple[Any, Any]) -> None:
        """Check a call with the key of some episode, which may have finished. `ends`: the client's, then ours."""
        holder = self._holders.get(key)
        is_own = holder is not None and holder.sockets.has(ends)
        if not is_own:
            if any(other.sockets.has(ends) for other in self._holders.values()):
                raise self._stop(
                    "An agent made a call with the key of another episode. If it started a task that serves all "
                    "episodes, such as a queue's worker or a proxy, give create_task context=contextvars.Context()."
                )
            self._calls_from_threads += _of_no_episode.has(ends)
        if holder:
            if not (is_own and holder.has_called):  # It is enough to look once, where the socket tells.
                self._check_globals()
            holder.has_called = True

    def _check_globals(self) -> None:
        if len(self._holders) == 1:
            return
        places = {f"the variable {name}": os.environ.get(name) for name in os.environ}
        places["openai.api_key"] = getattr(sys.modules.get("openai"), "api_key", None)
        for place, value in places.items():
            if value in self._holders:
                raise self._stop(f"An agent has put its key into {place}.")

    def _stop(self, cause: str) -> InputError:
        error = InputError(f"{cause} {_FIX}")
        for holder in self._holders.values():
            holder.runner.stop_run(error)
        return error


def _note_socket(frame: FrameType) -> None:
    _of_this_context.get().add(frame.f_locals["self"])


report_calls(socket.socket.__init__, _note_socket)
