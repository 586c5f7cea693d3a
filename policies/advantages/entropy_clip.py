"""GRPO without the tokens whose update would move the entropy most."""

import torch
from torch import Tensor

from ding_llm.errors import fraction, positive
from ding_llm.policies.masked import masked_mean, masked_variance

from .base import ADVANTAGE_FN, TokenAdvantageFn, TokenOutput
from .batched import GRPOAdvantageFn, by_group

_MIN_STD = 1e-12


def _discriminator(logprob: Tensor, entropy: Tensor) -> Tensor:
    """S = p (H + log p). Making a token likelier lowers the entropy if its S is above the expected one."""
    return logprob.exp() * (entropy + logprob)


def _mask_out(clipped: Tensor, advantages: Tensor, action_mask: Tensor, **statistics: Tensor) -> TokenOutput:
    """Take the clipped tokens out of the action mask, and report their share."""
    mask = action_mask.bool()
    tokens_of = {
        "frac_clipped": mask,
        "frac_clipped_pos": mask & (advantages > 0),
        "frac_clipped_neg": mask & (advantages < 0),
    }
    metrics = {name: masked_mean(clipped, tokens) for name, tokens in tokens_of.items()} | statistics
    fields = {"advantages": advantages, "action_mask": action_mask * ~clipped}
    return fields, {name: value.item() for name, value in metrics.items()}


@ADVANTAGE_FN.register_module("clipb")
class ClipBAdvantageFn(TokenAdvantageFn):
    """Masks penalised tokens whose S lies over `mu` deviations below the batch's mean."""

    def __init__(self, epsilon: float = 1e-6, mu: float = 2.5, zero_lone_rewards: bool = True) -> None:
        self._grpo = GRPOAdvantageFn(epsilon, zero_lone_rewards)
        self.mu = positive("mu", mu)

    def compute(
        self, token_level_rewards: Tensor, group: Tensor, rollout_logprob: Tensor, entropy: Tensor, action_mask: Tensor
    ) -> TokenOutput:
        advantages = by_group(self._grpo.of_group, token_level_rewards, group)
        score = _discriminator(rollout_logprob, entropy)
        mean = masked_mean(score, action_mask)
        variance = masked_variance(score, action_mask)
        clipped = (advantages < 0) & (score - mean < -self.mu * variance.sqrt()) & (variance.sqrt() >= _MIN_STD)
        return _mask_out(clipped, advantages, action_mask, ES=mean, varS=variance)


@ADVANTAGE_FN.register_module("clipv")
class ClipVAdvantageFn(TokenAdvantageFn):
    """Masks unrewarded tokens whose S lies over `mu` deviations below `necs`, its expectation over the vocabulary."""

    def __init__(
        self, epsilon: float = 1e-6, mu: float = 8.5, max_frac: float = 1e-4, zero_lone_rewards: bool = True
    ) -> None:
        self._grpo = GRPOAdvantageFn(epsilon, zero_lone_rewards)
        self.mu = positive("mu", mu)
        self.max_frac = fraction("max_frac", max_frac)

    def compute(
        self,
        token_level_rewards: Tensor,
        group: Tensor,
        old_logprob: Tensor,
        entropy: Tensor,
        necs: Tensor,
        action_mask: Tensor,
    ) -> TokenOutput:
        advantages = by_group(self._grpo.of_group, token_level_rewards, group)
        mask = action_mask.bool()
        shortfall = necs - _discriminator(old_logprob, entropy)
        std = masked_variance(shortfall, mask).sqrt()
        limit = self.max_frac * int(mask.sum())
        clipped = mask & (advantages <= 0) & (shortfall > self.mu * std) & (std >= _MIN_STD)
        if clipped.sum() > limit:
            ranked = torch.where(clipped & (advantages < 0), shortfall, -torch.inf).flatten()
            worst = torch.zeros_like(clipped).flatten().index_fill(0, ranked.topk(max(int(limit), 1)).indices, True)
            clipped &= (advantages >= 0) | worst.view_as(clipped)
        return _mask_out(clipped, advantages, action_mask, stdD=std)
