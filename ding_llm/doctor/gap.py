"""Compares the sampler with the learner, apart from any loss, reward or learning rate."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ding_llm.data import Experience, collate
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.microbatch import Splitter

from .record import Gap

ENOUGH = 0.5
"""Log-prob per token by which an update stands clear of any rounding."""


def measure_gap(policy: LLMPolicy, rows: Sequence[Experience], most: int = 3) -> tuple[Gap | None, float]:
    """The gap over up to `most` of the rows, if they have log-probs; and the learner's seconds per token."""
    if not (rows := _spread(rows, most)):
        return None, 0.0
    began = time.perf_counter()
    learner = _logprobs(policy, rows)
    seconds = (time.perf_counter() - began) / sum(len(each.tokens) for each in rows)
    if any(each.logprobs is None for each in rows):
        return None, seconds
    sampler = torch.cat([torch.from_numpy(each.per_token("logprobs")[each.action_mask]) for each in rows])
    return Gap((learner - sampler).abs().mean().item(), len(sampler)), seconds


@torch.no_grad()
def move_weights(policy: LLMPolicy, rows: Sequence[Experience]) -> float:
    """Add noise to the trained weights until the log-probs have moved by `ENOUGH`, and return by how much they have.

    The engine hears of it as it does of a step's update.
    """
    rows = _spread(rows, 1)
    before, moved = _logprobs(policy, rows), 0.0
    for scale in (0.1, 0.15, 0.25, 0.4, 0.7, 1.2, 2.0, 4.0, 8.0):
        weights = policy.sampler_weights()
        noise = torch.Generator(next(iter(weights.values())).device).manual_seed(policy.version)
        for each in weights.values():
            # By the tensor's own size. A new adapter's second half is 0, and has none.
            size = max(each.norm().item() / each.numel() ** 0.5, 0.02)
            each.add_(torch.empty_like(each).uniform_(-1, 1, generator=noise), alpha=scale * size)
        policy.load_sampler_weights(policy.version + 1, weights)
        if not (moved := (_logprobs(policy, rows) - before).abs().mean().item()) < ENOUGH:
            break
    return moved


def _spread(rows: Sequence[Experience], most: int) -> list[Experience]:
    usable = [each for each in rows if each.action_mask.any()]
    return usable[:: max(len(usable) // max(most, 1), 1)][:most]


def _logprobs(policy: LLMPolicy, rows: Sequence[Experience]) -> Tensor:
    """Of every action token, row after row."""
    batch = dict(
        collate([Experience(each.tokens, each.action_mask, temperature=each.temperature) for each in rows]).items()
    )
    batch["temperature"] = batch["temperature"].nan_to_num(policy.cfg.rollout.temperature)
    scores = Splitter(batch, policy.cfg.train.tokens_per_microbatch).logprobs(policy._models.learner)
    return scores.cpu()[batch["action_mask"].bool()]
