"""Runs requests on any engine, with their stop strings and thinking budgets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ding_llm.errors import InputError

from .engine import Completion, Engine, Request
from .sampler import sample_seed

# Negative, as episodes count their sessions up from 0.
_own_sessions = itertools.count(-1, -1)


@dataclass
class _Reply:
    """A reply that may take several of the engine's requests."""

    request: Request
    """The latest of them."""
    completion: Completion
    """All of the reply before that request. It has the id of the first."""
    own_session: int | None
    """Holds the cache between two requests, if the caller gave no session."""


class Steering:
    """Stands between a caller and an engine. It ends replies at their stop strings, and forces reasoning to close."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._replies: dict[int, _Reply] = {}
        """Those that may end early, by the id of their latest request."""

    def submit(self, request: Request) -> int:
        if not request.may_end_early:
            return self._engine.submit(request)
        own_session = next(_own_sessions) if request.thinking and request.session is None else None
        if own_session is not None:
            request = replace(request, session=own_session)
        reply = _Reply(request, Completion(-1), own_session)
        request_id = None
        if request.early_end([]) == 0:  # The prompt opens the reasoning, and there is no budget for any.
            request_id = self._close_reasoning(reply, [])
            request = replace(request, thinking=None)  # For the case that the closing has no room.
        if request_id is None:
            reply.request = request
            request_id = self._engine.submit(request)
        reply.completion.request_id = request_id
        self._replies[request_id] = reply
        return request_id

    def step(self) -> list[Completion]:
        finished = []
        for part in self._engine.step():
            reply = self._replies.pop(part.request_id, None)
            if reply is None:
                finished.append(part)
            elif (request_id := self._take(reply, part)) is not None:
                self._replies[request_id] = reply
            else:
                self._release(reply)
                finished.append(reply.completion)
        return finished

    def abort(self, request_id: int) -> None:
        """Drop a request, by the id that `submit` gave it."""
        for latest_id, reply in self._replies.items():
            if reply.completion.request_id == request_id:
                self._engine.abort(latest_id)
                self._release(self._replies.pop(latest_id))
                return
        self._engine.abort(request_id)

    def _take(self, reply: _Reply, part: Completion) -> int | None:
        """Add the engine's completion to the reply. Returns the id of the request that goes on with it, if any."""
        request = reply.request
        end = request.early_end(part.tokens) if part.tokens else None
        if end is not None:
            part.cut(end)
        whole = reply.completion
        whole.tokens += part.tokens
        whole.logprobs += part.logprobs
        whole.versions += part.versions
        whole.kept_counts += part.kept_counts
        whole.kept_ids.extend(part.kept_ids)
        whole.finish_reason = part.finish_reason
        if end is None or (part.tokens and part.tokens[-1] in request.stop_ids):
            return None
        whole.past_stop = request.stop.overshoot(part.tokens, end) if request.stop else None
        return self._close_reasoning(reply, part.tokens) if whole.past_stop is None else None

    def _close_reasoning(self, reply: _Reply, sampled: list[int]) -> int | None:
        """Force the closing after the tokens of the latest request, and ask for the rest, if there is room for any."""
        request, whole = reply.request, reply.completion
        assert request.thinking
        closing = request.thinking.marks.closing(sampled)
        room = request.max_new_tokens - len(sampled) - len(closing)
        whole.finish_reason = "length"
        if room < 1:
            return None
        rest = replace(
            request,
            prompt=[*request.prompt, *sampled, *closing],
            max_new_tokens=room,
            seed=sample_seed(request.seed, len(whole.tokens)),  # The first seed would draw the same numbers again.
            thinking=replace(request.thinking, tokens=0, opened_by_prompt=False),
            is_continuation=bool(sampled),
        )
        try:
            request_id = self._engine.submit(rest)
        except InputError:  # The context is full.
            return None
        reply.request = rest
        whole.forced += range(len(whole.tokens), len(whole.tokens) + len(closing))
        whole.tokens += closing
        whole.logprobs += [0.0] * len(closing)
        whole.versions += [-1] * len(closing)
        return request_id

    def _release(self, reply: _Reply) -> None:
        if reply.own_session is not None:
            self._engine.release(reply.own_session)


def generate(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Run requests to their end on an idle engine, and return the completions in the same order."""
    if engine.pending():
        raise RuntimeError("generate() needs an idle engine, or it would swallow the completions of other requests.")
    steering = Steering(engine)
    ids: list[int] = []
    done: dict[int, Completion] = {}
    try:
        for request in requests:
            ids.append(steering.submit(request))
        while engine.pending():
            done |= {completion.request_id: completion for completion in steering.step()}
    finally:
        for request_id in ids:
            if request_id not in done:
                steering.abort(request_id)
    return [done[request_id] for request_id in ids]
