"""What every engine offers."""

from array import array
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor

from ding_llm.data.images import ImageSpan

from .stop_strings import StopStrings
from .thinking import ThinkingBudget

DEFAULT_TOP_K = 256
"""The `top_k` of a request that has only `top_p` or `min_p`. It bounds the sets that are stored and scored."""


class WeightsLost(RuntimeError):
    """The engine had to start again, and the weights that it was given could be read only once."""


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
    min_p: float = 0.0
    """After the temperature, keep the tokens that have this share of the likeliest one's probability."""
    top_k: int = 0
    """Of those, keep this many of the likeliest. 0 or less keeps all, but see `DEFAULT_TOP_K`."""
    top_p: float = 1.0
    """Of those, keep the fewest that have this share of their probability."""
    needs_kept: bool = True
    """Whether the completion must say which tokens were kept, as the learner will score it."""
    stop: StopStrings | None = None
    thinking: ThinkingBudget | None = None
    """An engine only pauses the reply there. `Steering`, which `generate` uses, closes the reasoning and goes on."""
    is_continuation: bool = False
    """It goes on with a paused reply, whose cache is held. So it should start before the requests that wait."""

    def __post_init__(self) -> None:
        if not len(self.prompt) or self.max_new_tokens < 1 or not self.temperature >= 0:
            raise ValueError("A request needs a prompt, max_new_tokens of at least 1, and no negative temperature.")
        if not (0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ValueError("A request needs a top_p above 0, a min_p of at least 0, and neither above 1.")

    def most_kept(self, vocabulary: int) -> int:
        """How many tokens the sampler keeps at most; 0 if it cuts none off, as for a greedy reply."""
        if not self.temperature:
            return 0
        if 0 < self.top_k < vocabulary:
            return self.top_k
        return min(DEFAULT_TOP_K, vocabulary) if self.top_p < 1 or self.min_p > 0 else 0

    @property
    def cuts_tokens_off(self) -> bool:
        return bool(self.temperature) and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @cached_property
    def may_end_early(self) -> bool:
        return bool(self.stop or self.thinking)

    def early_end(self, tokens: Sequence[int], checked: int = 0) -> int | None:
        """The length at which a stop string or the thinking budget ends these tokens of the reply, or None.

        An engine asks as it goes, with the number that it has `checked`, and ends the reply there with `stop`. One that
        does not ask only wastes time, as `Steering` cuts its replies back.
        """
        ends = [rule.end(tokens, checked) for rule in (self.stop, self.thinking) if rule]
        return min((end for end in ends if end is not None), default=None)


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
    kept_counts: list[int] = field(default_factory=list)
    """For each sampled token, how many it was chosen from. Empty if the request cuts none off, or needs no sets."""
    kept_ids: MutableSequence[int] = field(default_factory=lambda: array("i"))
    """Their ids, end to end. `logprobs` are those within these sets."""
    forced: list[int] = field(default_factory=list)
    """The indices of the tokens that `Steering` put in. They were not sampled: log-prob 0, version -1."""
    past_stop: str | None = None
    """If `Steering` has found that a stop string ended the reply: what the last token has beyond that string."""

    def add_kept(self, sets: np.ndarray) -> None:
        """Append the kept ids [tokens, most kept] of further tokens, which are padded with -1."""
        is_kept = sets >= 0
        self.kept_counts += is_kept.sum(1).tolist()
        self.kept_ids += array("i", sets[is_kept].astype(np.int32).tobytes())

    def cut(self, length: int) -> None:
        """End the reply after this many tokens, with `stop`."""
        del self.tokens[length:], self.logprobs[length:], self.versions[length:], self.kept_counts[length:]
        del self.kept_ids[sum(self.kept_counts) :]
        self.finish_reason = "stop"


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
        """Sample from new weights, also in unfinished requests. None: a shared model has changed in place.

        Weights that can be read only once are taken on before this returns.
        """

    def sleep(self) -> None:
        """Give back the memory that the learner needs, as it is about to train. The engine wakes by itself."""

    def close(self) -> None:
        """Drop all requests and free the caches."""
