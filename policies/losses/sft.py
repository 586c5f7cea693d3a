"""Supervised losses."""

from math import log
from typing import Any

from torch import Tensor

from ding_llm.policies.masked import select

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput


def phi_function(token_prob: Tensor) -> Tensor:
    """p (1 - p): little weight for a token that the model knows well, or that is foreign to it."""
    return token_prob * (1 - token_prob)


@POLICY_LOSS_FN.register_module("sft")
class SFTLossFn(BuiltinLoss):
    """-logprob."""

    def __call__(self, logprob: Tensor, action_mask: Tensor, **kwargs: Any) -> LossOutput:
        return self.finish("sft_loss", -logprob, action_mask)


@POLICY_LOSS_FN.register_module("sft_is")
class SFTISLossFn(BuiltinLoss):
    """-logprob, weighted by the token's probability."""

    def __call__(self, logprob: Tensor, action_mask: Tensor, **kwargs: Any) -> LossOutput:
        logprob = select(logprob, action_mask)
        return self.finish("sft_is_loss", -logprob.detach().exp() * logprob, action_mask)


@POLICY_LOSS_FN.register_module("sft_phi")
class SFTPhiLossFn(BuiltinLoss):
    """-logprob, weighted by `phi_function`. A token likelier than `cutoff_prob` gets no gradient."""

    def __init__(self, backend: str = "verl", loss_agg_mode: str = "token-mean", cutoff_prob: float = 1.0) -> None:
        super().__init__(backend, loss_agg_mode)
        if not 0 < cutoff_prob <= 1:
            raise ValueError("cutoff_prob must be above 0 and at most 1.")
        self.cutoff_prob = cutoff_prob

    def __call__(self, logprob: Tensor, action_mask: Tensor, **kwargs: Any) -> LossOutput:
        logprob = select(logprob, action_mask)
        capped = logprob.clamp(max=log(self.cutoff_prob)) if self.cutoff_prob < 1 else logprob
        return self.finish("sft_phi_loss", -phi_function(logprob.detach().exp()) * capped, action_mask)
