"""What every engine offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ding_llm.data.images import ImageSpan


@dataclass(frozen=True)
class Request:
    """One reply to sample. These fields are all that shape it: nothing comes from the model's generation config."""

    prompt: Sequence[int]
    max_new_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    session: int | None = None
    """The engine may keep this sequence's KV cache, for the session's next request, until `release(session)`."""
    images: Sequence[ImageSpan] = ()
    """Those of the prompt."""

    def __post_init__(self) -> None:
        if not len(self.prompt) or self.max_new_tokens < 1 or not self.temperature >= 0:
            raise ValueError("A request needs a prompt, max_new_tokens of at least 1, and no negative temperature.")


@dataclass
class Completion:
    """The sampled ids, with the stop token if there was one."""

    request_id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Temperature included; for a greedy reply, at temperature 1."""
    versions: list[int] = field(default_factory=list)
    finish_reason: str = ""
    """`stop`, `length` or `abort`."""


class Engine(Protocol):
    """Takes requests at any time and works on all of them together. The caller drives it, so it needs no event loop."""

    def submit(self, request: Request) -> int:
        """Queue a request and return its id."""

    def step(self) -> list[Completion]:
        """Do some work, and return the requests that it finished."""

    def abort(self, request_id: int) -> Completion | None:
        """Stop a request and return what it has so far; None if it is not pending."""

    def release(self, session: int) -> None:
        """Free whatever was kept for a session."""

    def pending(self) -> int:
        """How many requests are unfinished."""

    def update_weights(self, version: int, weights: Mapping[str, Tensor] | None = None) -> None:
        """Sample from new weights, also in unfinished requests. None: a shared model has changed in place."""

    def sleep(self) -> None:
        """Give back the memory that the learner needs, as it is about to train. The engine wakes by itself."""

    def close(self) -> None:
        """Drop all requests and free the caches."""


def generate(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Run requests to their end on an idle engine, and return the completions in the same order."""
    if engine.pending():
        raise RuntimeError("generate() needs an idle engine, or it would swallow the completions of other requests.")
    ids: list[int] = []
    done: dict[int, Completion] = {}
    try:
        for request in requests:
            ids.append(engine.submit(request))
        while engine.pending():
            done |= {completion.request_id: completion for completion in engine.step()}
    finally:
        for request_id in ids:
            if request_id not in done:
                engine.abort(request_id)
    return [done[request_id] for request_id in ids]
