"""Policy gradients that differ only in the weight that each token gets."""

from typing import Any

import torch
from torch import Tensor

from ding_llm.policies.masked import log_ratio, select

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput


@POLICY_LOSS_FN.register_module("importance_sampling")
class ImportanceSamplingLossFn(BuiltinLoss):
    """-A r."""

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        log_ratios = log_ratio(logprob, old_logprob, action_mask)
        terms = -select(advantages, action_mask) * log_ratios.exp()
        return self.finish("pg_loss", terms, action_mask, approx_kl=-log_ratios, **{"ratio/mean": log_ratios.exp()})


@POLICY_LOSS_FN.register_module("opmd")
class OPMDPolicyLossFn(BuiltinLoss):
    """-A logprob / (1 + tau)."""

    def __init__(self, backend: str = "verl", tau: float = 1.0, loss_agg_mode: str = "token-mean") -> None:
        super().__init__(backend, loss_agg_mode)
        if tau < 0:
            raise ValueError("tau cannot be negative.")
        self.tau = tau

    def __call__(self, logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any) -> LossOutput:
        return self.finish("opmd_loss", -select(advantages, action_mask) * logprob / (1 + self.tau), action_mask)


@POLICY_LOSS_FN.register_module("sppo")
class sPPOPolicyLossFn(BuiltinLoss):
    """-A log r, where 1 / (1 + epsilon) <= r <= 1 + epsilon."""

    def __init__(self, backend: str = "verl", epsilon: float = 0.3, loss_agg_mode: str = "token-mean") -> None:
        super().__init__(backend, loss_agg_mode)
        if epsilon < 0:
            raise ValueError("epsilon cannot be negative.")
        self.epsilon = epsilon

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        log_ratios = log_ratio(logprob, old_logprob, action_mask)
        inside = log_ratios.abs().exp() <= 1 + self.epsilon
        terms = -select(advantages, action_mask) * select(log_ratios, inside)
        return self.finish("pg_loss", terms, action_mask, pg_clipfrac=~inside)


@POLICY_LOSS_FN.register_module("topr")
class TOPRPolicyLossFn(BuiltinLoss):
    """-A logprob, weighted by min(r, 1) where A is at most the threshold."""

    def __init__(
        self, backend: str = "verl", advantage_threshold: float = 0.0, loss_agg_mode: str = "token-mean"
    ) -> None:
        super().__init__(backend, loss_agg_mode)
        self.advantage_threshold = advantage_threshold

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        advantages = select(advantages, action_mask)
        ratio = log_ratio(logprob.detach(), old_logprob, action_mask).exp()
        alpha = torch.where(advantages <= self.advantage_threshold, ratio.clamp(max=1), 1)
        return self.finish("topr_loss", -alpha * advantages * logprob, action_mask, avg_alpha=alpha, avg_ratio=ratio)


@POLICY_LOSS_FN.register_module("cispo")
class CISPOPolicyLossFn(BuiltinLoss):
    """-A logprob, weighted by clip(r). Unlike in PPO, a clipped token keeps its gradient."""

    def __init__(
        self,
        backend: str = "verl",
        clip_range_low: float = 1.0,
        clip_range_high: float = 0.28,
        enable_mask_clip: bool = False,
        mask_clip_range_low: float = 1.0,
        mask_clip_range_high: float = 0.28,
        loss_agg_mode: str = "token-mean",
    ) -> None:
        super().__init__(backend, loss_agg_mode)
        if min(clip_range_low, clip_range_high, mask_clip_range_low, mask_clip_range_high) < 0:
            raise ValueError("A clip range cannot be negative.")
        self.clip_range_low = clip_range_low
        self.clip_range_high = clip_range_high
        self.enable_mask_clip = enable_mask_clip
        self.mask_clip_range_low = mask_clip_range_low
        self.mask_clip_range_high = mask_clip_range_high

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        advantages = select(advantages, action_mask)
        log_ratios = log_ratio(logprob.detach(), old_logprob, action_mask)
        ratio = log_ratios.exp()
        kept = torch.ones_like(ratio, dtype=torch.bool)
        if self.enable_mask_clip:
            too_high = (advantages > 0) & (ratio > 1 + self.mask_clip_range_high)
            too_low = (advantages < 0) & (ratio < 1 - self.mask_clip_range_low)
            kept = ~(too_high | too_low)
        weight = select(ratio.clamp(1 - self.clip_range_low, 1 + self.clip_range_high), kept)
        terms = -weight * advantages * logprob
        return self.finish("cispo_loss", terms, action_mask, ppo_kl=-log_ratios, unmasked_frac=kept)
