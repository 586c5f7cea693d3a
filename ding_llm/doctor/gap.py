"""Compares the sampler with the learner, apart from any loss, reward or learning rate."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isnan

import torch
from torch import Tensor

from ding_llm.data import Experience, collate
from ding_llm.model.weight_stream import LazyWeights, shapes_of
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.microbatch import Splitter

from .record import Gap

CLEAR_UPDATE = 0.5
"""Log-prob per token by which an update stands clear of any rounding."""


def measure_gap(policy: LLMPolicy, rows: Sequence[Experience], most: int = 3) -> tuple[Gap | None, float]:
    """The gap over up to `most` of the rows, if they have log-probs; and the learner's seconds per token."""
    rows = _spread(rows, most)
    if not rows:
        return None, 0.0
    began = time.perf_counter()
    learner = _logprobs(policy, rows)
    seconds = (time.perf_counter() - began) / sum(len(row.tokens) for row in rows)
    if any(row.logprobs is None for row in rows):
        return None, seconds
    sampler = torch.cat([torch.from_numpy(row.per_token("logprobs")[row.action_mask]) for row in rows])
    return Gap((learner - sampler).abs().mean().item(), len(sampler)), seconds


@torch.no_grad()
def move_weights(policy: LLMPolicy, rows: Sequence[Experience]) -> float:
    """Add noise to the trained weights until the log-probs move by `CLEAR_UPDATE`, and return how far they have.

    The engine hears of it as it does of a step's update.
    """
    rows = [replace(row, kept_counts=None, kept_ids=None) for row in _spread(rows, 1)]
    before = _logprobs(policy, rows)
    moved = 0.0
    for scale in (0.1, 0.15, 0.25, 0.4, 0.7, 1.2, 2.0, 4.0, 8.0):
        generator = torch.Generator(policy.device).manual_seed(policy.version)
        policy.load_sampler_weights(policy.version + 1, _with_noise(policy.sampler_weights(), scale, generator))
        moved = (_logprobs(policy, rows) - before).abs().mean().item()
        if moved >= CLEAR_UPDATE or isnan(moved):
            break
    return moved


def _with_noise(weights: Mapping[str, Tensor], scale: float, generator: torch.Generator) -> LazyWeights:
    def noisy(weight: Tensor) -> Tensor:
        # By the tensor's own size. A new adapter's second half is 0, and has none.
        size = max(weight.norm().item() / weight.numel() ** 0.5, 0.02)
        return torch.empty_like(weight).uniform_(-1, 1, generator=generator).mul_(scale * size).add_(weight)

    return LazyWeights(shapes_of(weights), lambda names, dtype: [noisy(weights[name]).to(dtype) for name in names])


def _spread(rows: Sequence[Experience], most: int) -> list[Experience]:
    """Up to `most` rows that have actions, evenly spaced."""
    usable = [row for row in rows if row.action_mask.any()]
    return usable[:: max(len(usable) // max(most, 1), 1)][:most]


def _logprobs(policy: LLMPolicy, rows: Sequence[Experience]) -> Tensor:
    """The learner's log-prob of every action token, row after row."""
    bare = [replace(row, extras={}, turns=[], continued=False) for row in rows]
    batch = dict(collate(bare).items())
    batch["temperature"] = batch["temperature"].nan_to_num(policy.cfg.rollout.temperature)
    scores = Splitter(batch).logprobs(policy.models.learner)
    return scores.cpu()[batch["action_mask"].bool()]
