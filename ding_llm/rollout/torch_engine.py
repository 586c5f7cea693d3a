"""The built-in engine, which samples from the learner's own model."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..model.language_model import LanguageModel
from .engine import Completion, Request
from .plain_decoder import PlainDecoder
from .sampler import sample
from .shared_decoder import SharedDecoder

# Tokens decoded in one `step`, unless a reply ends first. Autocast converts the weights once for all of them.
_TOKENS_PER_STEP = 16


@dataclass
class _Job:
    request: Request
    completion: Completion
    tokens: list[int]
    max_tokens: int
    rng: np.random.Generator


class TorchEngine:
    """An `Engine`. Finished rows leave the batch at once, and waiting ones take their places."""

    def __init__(self, model: LanguageModel, context_tokens: int | None, max_running: int, version: int = 0) -> None:
        self._model = model
        self._context_tokens = context_tokens
        self._max_running = max_running
        self._version = version
        self._decoder = SharedDecoder(model) if model.shares_prefixes else PlainDecoder(model)
        self._ids = itertools.count()
        self._waiting: dict[int, _Job] = {}
        self._running: dict[int, _Job] = {}
        self._sessions: set[int] = set()

    def submit(self, request: Request) -> int:
        size = len(request.prompt)
        limit = min(size + request.max_new_tokens, self._context_tokens or size + request.max_new_tokens)
        if limit <= size:
            raise InputError(f"A prompt of {size} tokens fills the model's context of {limit}. Shorten it.")
        vocabulary = self._model.module.get_input_embeddings().weight.shape[0]
        if not 0 <= min(request.prompt) <= max(request.prompt) < vocabulary:
            raise InputError(f"A prompt has ids beyond the model's {vocabulary}. Use the model's own tokenizer.")
        key = next(self._ids)
        self._waiting[key] = _Job(
            request, Completion(key), list(request.prompt), limit, np.random.default_rng(request.seed)
        )
        return key

    def step(self) -> list[Completion]:
        # Admitting costs a pass through the model, so a long queue waits for several places to open.
        room = self._max_running - len(self._running)
        if room >= min(len(self._waiting), self._max_running // 4):
            for key in list(itertools.islice(self._waiting, room)):
                self._running[key] = self._waiting.pop(key)
        try:
            with torch.no_grad(), self._model.autocast():
                for _ in range(_TOKENS_PER_STEP if self._running else 0):
                    if finished := self._next_tokens():
                        return [self._remove(key) for key in finished]
        except BaseException:
            self._decoder.reset()  # It may be half written; the next step rebuilds it.
            raise
        return []

    def abort(self, request_id: int) -> Completion | None:
        if request_id not in self._running and request_id not in self._waiting:
            return None
        completion = self._remove(request_id)
        completion.finish_reason = "abort"
        return completion

    def release(self, session: int) -> None:
        self._sessions.discard(session)
        if isinstance(self._decoder, SharedDecoder):
            self._decoder.release(session)
        self._free_if_idle()

    def pending(self) -> int:
        return len(self._waiting) + len(self._running)

    def update_weights(self, version: int, weights: Mapping[str, Tensor] | None = None) -> None:
        if weights is not None:
            self._model.module.load_state_dict(weights)
        self._version = version
        # Unfinished sequences are read again, so nothing that the old weights computed is used.
        self._decoder.reset()

    def close(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._sessions.clear()
        self._decoder.reset()

    def _next_tokens(self) -> list[int]:
        """Add a token to every running sequence, and return the ids of those that ended."""
        keys, logits = self._decoder.advance({key: job.tokens for key, job in self._running.items()})
        jobs = [self._running[key] for key in keys]
        tokens, logprobs = sample(logits, [job.request.temperature for job in jobs], [job.rng.random() for job in jobs])
        for job, token, logprob in zip(jobs, tokens, logprobs, strict=True):
            job.tokens.append(token)
            job.completion.tokens.append(token)
            job.completion.logprobs.append(logprob)
            job.completion.versions.append(self._version)
            if token in job.request.stop_ids:
                job.completion.finish_reason = "stop"
            elif len(job.tokens) >= job.max_tokens:
                job.completion.finish_reason = "length"
        return [key for key, job in zip(keys, jobs, strict=True) if job.completion.finish_reason]

    def _remove(self, key: int) -> Completion:
        job = self._running.pop(key, None) or self._waiting.pop(key)
        if job.request.session is not None and isinstance(self._decoder, SharedDecoder):
            self._sessions.add(job.request.session)
            self._decoder.keep(key, job.tokens, job.request.session)
        self._free_if_idle()
        return job.completion

    def _free_if_idle(self) -> None:
        if not self.pending() and not self._sessions:
            self._decoder.reset()  # The learner needs the memory.
