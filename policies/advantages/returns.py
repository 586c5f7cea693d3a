"""Advantages from the rewards that follow each token. They step over action tokens only."""

import numpy as np
import torch
from torch import Tensor

from ding_llm.errors import fraction
from ding_llm.policies.masked import masked_whiten

from .base import ADVANTAGE_FN, TokenAdvantageFn, TokenOutput


def _gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    # On the host: a kernel launch for each column would cost more than the arithmetic.
    reward, value, acts = (each.cpu().double().numpy() for each in (rewards, values, mask))
    result, (ahead, next_value) = np.zeros_like(reward), np.zeros((2, len(reward)))
    for at in reversed(range(reward.shape[1])):
        delta = reward[:, at] + gamma * next_value - value[:, at]
        result[:, at] = ahead = np.where(acts[:, at], delta + gamma * lam * ahead, ahead)
        next_value = np.where(acts[:, at], value[:, at], next_value)
    return torch.from_numpy(result).to(rewards.device)


def _to_go(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    return _gae(rewards, torch.zeros_like(rewards), mask, gamma, 1.0)


@ADVANTAGE_FN.register_module("ppo")
class PPOAdvantageFn(TokenAdvantageFn):
    """Generalised advantage estimation from a critic's values, whitened over the batch."""

    def __init__(self, gamma: float = 1.0, lam: float = 1.0) -> None:
        self.gamma, self.lam = fraction("gamma", gamma), fraction("lam", lam)

    def compute(self, token_level_rewards: Tensor, values: Tensor, action_mask: Tensor) -> TokenOutput:
        raw = _gae(token_level_rewards, values, action_mask, self.gamma, self.lam)
        return {"advantages": masked_whiten(raw, action_mask), "returns": raw + values}, {}


@ADVANTAGE_FN.register_module("reinforceplusplus")
class REINFORCEPLUSPLUSAdvantageFn(TokenAdvantageFn):
    """The discounted return, whitened over the batch."""

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = fraction("gamma", gamma)

    def compute(self, token_level_rewards: Tensor, action_mask: Tensor) -> TokenOutput:
        returns = _to_go(token_level_rewards, action_mask, self.gamma)
        return {"advantages": masked_whiten(returns, action_mask), "returns": returns}, {}


@ADVANTAGE_FN.register_module("remax")
class REMAXAdvantageFn(TokenAdvantageFn):
    """The return, less the reward of the greedy reply."""

    def compute(self, token_level_rewards: Tensor, reward_baselines: Tensor, action_mask: Tensor) -> TokenOutput:
        returns = _to_go(token_level_rewards, action_mask, 1.0)
        return {"advantages": returns - reward_baselines[:, None], "returns": returns}, {}
