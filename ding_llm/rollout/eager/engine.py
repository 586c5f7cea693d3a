"""The built-in engine, which samples from the learner's own model."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.cpu.heap import return_freed_memory
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.upload import upload
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.jobs import NOT_FINITE, Job
from ding_llm.rollout.sampler import sample, sampler_in_c

from .plain_decoder import PlainDecoder
from .shared_decoder import SharedDecoder

# This engine's cache has no budget, so more rows have to be asked for.
DEFAULT_ROWS = 128
# Tokens decoded in one `step`, unless a reply ends first. Autocast converts the weights once for all of them.
_TOKENS_PER_STEP = 16
# Tokens decoded before the host looks at them. A GPU would idle during each look, which costs more than the tokens
# that are decoded past a reply's end.
_UNSEEN_TOKENS = {"cpu": 1, "cuda": _TOKENS_PER_STEP}
# On a CPU, freed memory goes back before and after this many requests. Fewer would notice the page faults that follow.
_LARGE_ROUND = 128


@dataclass
class _Job:
    request: Request
    completion: Completion
    tokens: list[int]
    max_tokens: int
    rng: np.random.Generator

    def add(self, token: int, logprob: float, version: int) -> None:
        if not math.isfinite(logprob):
            raise FloatingPointError(NOT_FINITE)
        self.tokens.append(token)
        self.completion.tokens.append(token)
        self.completion.logprobs.append(logprob)
        self.completion.versions.append(version)
        if token in self.request.stop_ids:
            self.completion.finish_reason = "stop"
        elif len(self.tokens) >= self.max_tokens:
            self.completion.finish_reason = "length"


class TorchEngine:
    """An `Engine`. Finished rows leave the batch at once, and waiting ones take their places."""

    def __init__(self, model: LanguageModel, context_tokens: int | None, max_running: int, version: int = 0) -> None:
        self._model = model
        self._context_tokens = context_tokens
        self._max_running = max_running
        self._version = version
        self._decoder = SharedDecoder(model) if model.shares_prefixes else PlainDecoder(model)
        self._unseen = _UNSEEN_TOKENS[model.device.type] if model.shares_prefixes else 1
        in_c = isinstance(self._decoder, SharedDecoder) and self._decoder.runs_in_c
        self._pick = sampler_in_c() if in_c else sample
        self._ids = itertools.count()
        self._waiting: dict[int, _Job] = {}
        self._running: dict[int, _Job] = {}
        self._sessions: set[int] = set()
        self._returns_memory = model.shares_prefixes and model.device.type == "cpu"
        self._in_large_round = False

    def submit(self, request: Request) -> int:
        key, vocabulary = next(self._ids), self._model.module.get_input_embeddings().weight.shape[0]
        job = Job.of(request, key, self._context_tokens, vocabulary)
        limit, rng = len(job.prompt) + job.max_new_tokens, np.random.default_rng(request.seed)
        self._waiting[key] = _Job(request, job.completion, list(request.prompt), limit, rng)
        return key

    def step(self) -> list[Completion]:
        if self._returns_memory and not self._in_large_round and self.pending() >= _LARGE_ROUND:
            self._in_large_round = True
            return_freed_memory()
        # Admitting costs a pass through the model, so a long queue waits for several places to open.
        room = self._max_running - len(self._running)
        if room >= min(len(self._waiting), self._max_running // 4):
            for key in list(itertools.islice(self._waiting, room)):
                self._running[key] = self._waiting.pop(key)
        try:
            with torch.no_grad(), self._model.autocast():
                for _ in range(_TOKENS_PER_STEP // self._unseen if self._running else 0):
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

    def sleep(self) -> None:
        """Does nothing: the weights are the learner's own, and the cache is freed whenever the engine is idle."""

    def close(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._sessions.clear()
        self._free_if_idle()

    def _next_tokens(self) -> list[int]:
        """Add tokens to every running sequence, and return the ids of those that ended."""
        keys, logits = self._decoder.advance({key: job.tokens for key, job in self._running.items()})
        jobs = [self._running[key] for key in keys]
        tokens, logprobs = self._sample(jobs, logits)
        for job, own_tokens, own_logprobs in zip(jobs, tokens.tolist(), logprobs.tolist(), strict=True):
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if not job.completion.finish_reason:
                    job.add(token, logprob, self._version)
        return [key for key, job in zip(keys, jobs, strict=True) if job.completion.finish_reason]

    def _sample(self, jobs: list[_Job], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and log-probs [rows, count], from these logits on. Nothing here waits for the device."""
        count = min(self._unseen, *(job.max_tokens - len(job.tokens) for job in jobs))
        heats = [[job.request.temperature] for job in jobs]
        temperatures = upload(heats, logits.device, torch.float32)
        uniforms = upload(np.array([job.rng.random(count) for job in jobs]), logits.device, torch.float64).split(1, 1)
        picks = [self._pick(logits, temperatures, uniforms[0], [0] in heats)]
        for each in uniforms[1:]:
            assert isinstance(self._decoder, SharedDecoder)
            picks.append(self._pick(self._decoder.extend(picks[-1][0]), temperatures, each, [0] in heats))
        tokens, logprobs = (torch.stack(each, 1) for each in zip(*picks, strict=True))
        return tokens, logprobs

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
            if self._in_large_round:
                self._in_large_round = False
                return_freed_memory()
