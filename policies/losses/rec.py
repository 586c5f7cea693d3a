"""REC: REINFORCE with a choice of clip, weight and regulariser."""

from typing import Any

import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.errors import one_of
from ding_llm.policies.masked import MAX_EXPONENT, masked_mean, select

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput


@POLICY_LOSS_FN.register_module("rec")
class RECPolicyLossFn(BuiltinLoss):
    """-A w k logprob + regulariser, where `clip_mode` picks the gate k and `weight` picks w."""

    def __init__(
        self,
        backend: str = "verl",
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        epsilon_low_prime: float = 0.6,
        epsilon_high_prime: float = 2.0,
        clip_mode: str = "none",
        weight: str = "none",
        regularizer: str = "none",
        regularizer_coef: float = 0.0,
        temp: float = 1.0,
    ) -> None:
        super().__init__(backend, "seq-mean-token-mean" if clip_mode == "gspo-one-side" else "token-mean")
        if not (0 < epsilon_low <= 1 and 0 < epsilon_low_prime <= 1):
            raise ValueError("epsilon_low and epsilon_low_prime must be above 0 and at most 1.")
        if min(epsilon_high, epsilon_high_prime, temp) <= 0 or regularizer_coef < 0:
            raise ValueError("epsilon_high, epsilon_high_prime and temp must be above 0, regularizer_coef at least 0.")
        self.epsilon_low = epsilon_low
        self.epsilon_high = epsilon_high
        self.epsilon_low_prime = epsilon_low_prime
        self.epsilon_high_prime = epsilon_high_prime
        self.clip_mode = one_of("clip_mode", clip_mode, ("none", "two-side", "one-side", "gspo-one-side", "ring"))
        self.weight = one_of("weight", weight, ("none", "importance_sampling", "gspo_importance_sampling", "advantage"))
        self.regularizer = one_of("regularizer", regularizer, ("none", "k2", "forward-kl"))
        if (regularizer == "none") != (regularizer_coef == 0):
            logger.warning("REC's regularizer has no effect unless both it and regularizer_coef are set.")
        self.regularizer_coef = regularizer_coef
        self.temp = temp

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        advantages = select(advantages, action_mask)
        log_ratios = select(logprob - old_logprob, action_mask)
        ratio = _exp(log_ratios.detach())
        row_ratio = _exp(masked_mean(log_ratios.detach(), action_mask, axis=1))[:, None].expand_as(ratio)
        kept = self._gate(row_ratio if self.clip_mode == "gspo-one-side" else ratio, advantages)
        weight = {
            "none": torch.ones_like(ratio),
            "importance_sampling": ratio,
            "gspo_importance_sampling": row_ratio,
            "advantage": _exp(advantages / self.temp),
        }[self.weight]
        terms = -advantages * select(weight, kept) * logprob
        if self.regularizer != "none":
            terms = terms + self.regularizer_coef * (log_ratios.square() if self.regularizer == "k2" else -logprob)
        return self.finish("pg_loss", terms, action_mask, pg_clipfrac=~kept)

    def _gate(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        above_low = ratio >= 1 - self.epsilon_low
        below_high = ratio <= 1 + self.epsilon_high
        good, bad = advantages >= 0, advantages <= 0
        match self.clip_mode:
            case "none":
                return torch.ones_like(good)
            case "two-side":
                return above_low & below_high
            case "ring":
                far_low = ratio <= 1 - self.epsilon_low_prime
                far_high = ratio >= 1 + self.epsilon_high_prime
                return (above_low & below_high) | (good & far_low) | (bad & far_high)
            case _:
                return (good & below_high) | (bad & above_low)


def _exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
