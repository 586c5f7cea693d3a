"""Schedules requests onto a `Decoder` of the learner's own model, and samples from its logits."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.cpu.heap import return_freed_memory
from ding_llm.model.cpu.sampler import sampler_in_c
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.upload import upload
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.jobs import NOT_FINITE, Job
from ding_llm.rollout.sampler import keep_likeliest, sample

from .decoder import Decoder
from .plain_decoder import PlainDecoder
from .shared_decoder import SharedDecoder

# This engine's cache has no budget, so more rows have to be asked for.
DEFAULT_ROWS = 128
# Tokens decoded in one `step`, unless a reply ends first. Autocast converts the weights once for all of them.
_TOKENS_PER_STEP = 16
# Tokens decoded before the host looks at them. A GPU would idle during each look, which costs more than the tokens
# that are decoded past a reply's end.
_BURST_TOKENS = {"cpu": 1, "cuda": _TOKENS_PER_STEP}
# On a CPU, freed memory goes back before and after this many requests. Fewer would notice the page faults that follow.
_LARGE_ROUND = 128


@dataclass
class _Sequence:
    job: Job
    tokens: list[int]
    """The prompt and the reply so far."""
    max_tokens: int
    rng: np.random.Generator

    def add(self, token: int, logprob: float, version: int) -> None:
        """Appends a sampled token, and sets `finish_reason` if it ends the reply."""
        if not math.isfinite(logprob):
            raise FloatingPointError(NOT_FINITE)
        request, completion = self.job.request, self.job.completion
        reply = completion.tokens
        self.tokens.append(token)
        reply.append(token)
        completion.logprobs.append(logprob)
        completion.versions.append(version)
        ends_early = request.may_end_early and request.early_end(reply, len(reply) - 1) is not None
        if ends_early or token in request.stop_ids:
            completion.finish_reason = "stop"
        elif len(self.tokens) >= self.max_tokens:
            completion.finish_reason = "length"


class TorchEngine:
    """An `Engine`. Finished rows leave the batch at once, and waiting ones take their places."""

    def __init__(self, model: LanguageModel, context_tokens: int | None, max_running: int, version: int = 0) -> None:
        self._model = model
        self._context_tokens = context_tokens
        self._max_running = max_running
        self._version = version
        self._decoder: Decoder = SharedDecoder(model) if model.shares_prefixes else PlainDecoder(model)
        self._burst_tokens = _BURST_TOKENS[model.device.type] if model.shares_prefixes else 1
        self._sampler = sampler_in_c(sample) if self._decoder.runs_in_c else sample
        self._ids = itertools.count()
        self._waiting: dict[int, _Sequence] = {}
        self._running: dict[int, _Sequence] = {}
        self._sessions: set[int] = set()
        self._returns_memory = model.shares_prefixes and model.device.type == "cpu"
        self._in_large_round = False

    def submit(self, request: Request) -> int:
        request_id = next(self._ids)
        vocabulary = len(self._model.module.get_input_embeddings().weight)
        job = Job.of(request, request_id, self._context_tokens, vocabulary)
        sequence = _Sequence(
            job, job.prompt.tolist(), len(job.prompt) + job.max_new_tokens, np.random.default_rng(request.seed)
        )
        if request.is_continuation:
            self._waiting = {request_id: sequence} | self._waiting
        else:
            self._waiting[request_id] = sequence
        return request_id

    def step(self) -> list[Completion]:
        if self._returns_memory and not self._in_large_round and self.pending() >= _LARGE_ROUND:
            self._in_large_round = True
            return_freed_memory()
        self._admit()
        if not self._running:
            return []
        try:
            with torch.no_grad(), self._model.autocast():
                for _ in range(_TOKENS_PER_STEP // self._burst_tokens):
                    finished = self._decode_burst()
                    if finished:
                        return [self._remove(request_id) for request_id in finished]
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

    def _admit(self) -> None:
        """Starts waiting requests. That costs a pass through the model, so a long queue waits for several rows."""
        room = self._max_running - len(self._running)
        if room >= min(len(self._waiting), self._max_running // 4):
            for request_id in list(itertools.islice(self._waiting, room)):
                self._running[request_id] = self._waiting.pop(request_id)

    def _decode_burst(self) -> list[int]:
        """Adds tokens to every running sequence, and returns the ids of those that ended."""
        running = {request_id: sequence.tokens for request_id, sequence in self._running.items()}
        request_ids, logits = self._decoder.advance(running)
        sequences = [self._running[request_id] for request_id in request_ids]
        tokens, logprobs, kept = self._sample_burst(sequences, logits)
        finished = []
        for row, (row_tokens, row_logprobs) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True)):
            sequence = sequences[row]
            completion = sequence.job.completion
            for token, logprob in zip(row_tokens, row_logprobs, strict=True):
                sequence.add(token, logprob, self._version)
                if completion.finish_reason:
                    finished.append(completion.request_id)
                    break
            if kept is not None and sequence.job.reports_kept:
                completion.add_kept(kept[row, : len(completion.tokens) - len(completion.kept_counts)])
        return finished

    def _sample_burst(self, sequences: list[_Sequence], logits: Tensor) -> tuple[Tensor, Tensor, np.ndarray | None]:
        """Samples tokens and log-probs [rows, steps] from these logits on, with the kept ids if any row has a set.

        Nothing between two tokens waits for the device.
        """
        jobs = [sequence.job for sequence in sequences]
        steps = min(self._burst_tokens, *(sequence.max_tokens - len(sequence.tokens) for sequence in sequences))
        any_greedy = any(job.request.temperature == 0 for job in jobs)
        temperatures = upload([[job.request.temperature] for job in jobs], logits.device, torch.float32)
        most_kept = max(job.most_kept for job in jobs)
        cuts = upload([job.cuts for job in jobs], logits.device, torch.float64) if most_kept else None
        draws = np.array([sequence.rng.random(steps) for sequence in sequences])
        tokens: list[Tensor] = []
        logprobs: list[Tensor] = []
        kept: list[Tensor] = []
        for uniforms in upload(draws, logits.device, torch.float64).split(1, 1):
            if tokens:
                assert isinstance(self._decoder, SharedDecoder)  # The other's bursts are of one token.
                logits = self._decoder.extend(tokens[-1])
            if cuts is not None:
                logits, kept_ids = keep_likeliest(logits, temperatures, cuts, most_kept)
                kept.append(kept_ids)
            token, logprob = self._sampler(logits, temperatures, uniforms, any_greedy)
            tokens.append(token)
            logprobs.append(logprob)
        kept_by_row = torch.stack(kept, 1).cpu().numpy() if kept else None
        return torch.stack(tokens, 1), torch.stack(logprobs, 1), kept_by_row

    def _remove(self, request_id: int) -> Completion:
        sequence = self._running.pop(request_id, None) or self._waiting.pop(request_id)
        session = sequence.job.request.session
        if session is not None and self._decoder.keeps_sessions:
            self._sessions.add(session)
            self._decoder.keep(request_id, sequence.tokens, session)
        self._free_if_idle()
        return sequence.job.completion

    def _free_if_idle(self) -> None:
        if not self.pending() and not self._sessions:
            self._decoder.reset()  # The learner needs the memory.
            if self._in_large_round:
                self._in_large_round = False
                return_freed_memory()
