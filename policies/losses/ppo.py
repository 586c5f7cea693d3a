"""The clipped surrogate of PPO."""

from typing import Any

import torch
from torch import Tensor

from ding_llm.policies.masked import log_ratio, masked_mean, metric, select

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput


def clip_bounds(both: float | None, low: float | None, high: float | None) -> tuple[float, float]:
    """The lower and the upper clip range. `both` stands for either that is not given."""
    if low is None:
        low = both
    if high is None:
        high = both
    if low is None or high is None:
        raise ValueError("Give clip_range, or both clip_range_low and clip_range_high.")
    if low < 0 or high < 0:
        raise ValueError("A clip range cannot be negative.")
    return low, high


@POLICY_LOSS_FN.register_module("ppo")
class PPOPolicyLossFn(BuiltinLoss):
    """max(-A r, -A clip(r)), and at most -A c where A < 0."""

    def __init__(
        self,
        backend: str = "verl",
        clip_range: float | None = 0.2,
        clip_range_low: float | None = None,
        clip_range_high: float | None = None,
        clip_ratio_c: float = 3.0,
        loss_agg_mode: str = "token-mean",
        enable_sequence_masking: bool = False,
        delta_sequence_masking: float = 0.1,
        fallback_to_policy_gradient: bool = False,
    ) -> None:
        super().__init__(backend, loss_agg_mode)
        if clip_ratio_c <= 1:
            raise ValueError("clip_ratio_c must be above 1.")
        self.clip_range_low, self.clip_range_high = clip_bounds(clip_range, clip_range_low, clip_range_high)
        self.clip_ratio_c = clip_ratio_c
        self.enable_sequence_masking = enable_sequence_masking
        self.delta_sequence_masking = delta_sequence_masking
        self.fallback_to_policy_gradient = fallback_to_policy_gradient

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        advantages = select(advantages, action_mask)
        if self.fallback_to_policy_gradient:
            old_logprob = logprob.detach()
        log_ratios = log_ratio(logprob, old_logprob, action_mask)
        ratio = log_ratios.exp()
        unclipped = -advantages * ratio
        clipped = -advantages * ratio.clamp(1 - self.clip_range_low, 1 + self.clip_range_high)
        terms = torch.where(clipped > unclipped, clipped, unclipped)
        ceiling = -advantages * self.clip_ratio_c
        capped = (advantages < 0) & (terms > ceiling)
        terms = torch.where(capped, ceiling, terms)
        metrics = {"ppo_kl": -log_ratios, "pg_clipfrac": clipped > unclipped, "pg_clipfrac_lower": capped}
        extra = {}
        if self.enable_sequence_masking:
            row_kl = masked_mean(-log_ratios.detach(), action_mask, axis=1)
            dropped = (advantages < 0) & (row_kl[:, None] > self.delta_sequence_masking)
            terms = select(terms, ~dropped)
            metrics["seq_mask/masked_tokens"] = dropped
            extra["seq_mask/mean_sequence_kl"] = metric(row_kl.sum()) / max(len(row_kl), 1)
        loss, means = self.finish("pg_loss", terms, action_mask, **metrics)
        return loss, means | extra

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {
            "clip_range": 0.2,
            "clip_ratio_c": 3.0,
            "loss_agg_mode": "token-mean",
            "enable_sequence_masking": False,
            "delta_sequence_masking": 0.1,
            "fallback_to_policy_gradient": False,
        }
