"""Advantages from the rewards that follow each token. They step over action tokens only."""

import numpy as np
import torch
from torch import Tensor

from ding_llm.errors import fraction
from ding_llm.policies.masked import masked_whiten

from .base import ADVANTAGE_FN, TokenAdvantageFn, TokenOutput


def _gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates. On the host, as a kernel launch per column would cost more than its work."""
    reward, value, is_action = (tensor.cpu().double().numpy() for tensor in (rewards, values, mask))
    advantages = np.zeros_like(reward)
    next_advantage = np.zeros(len(reward))
    next_value = np.zeros(len(reward))
    for t in reversed(range(reward.shape[1])):
        delta = reward[:, t] + gamma * next_value - value[:, t]
        next_advantage = np.where(is_action[:, t], delta + gamma * lam * next_advantage, next_advantage)
        next_value = np.where(is_action[:, t], value[:, t], next_value)
        advantages[:, t] = next_advantage
    return torch.from_numpy(advantages).to(rewards.device)


def _discounted_returns(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    return _gae(rewards, torch.zeros_like(rewards), mask, gamma, 1.0)


@ADVANTAGE_FN.register_module("ppo")
class PPOAdvantageFn(TokenAdvantageFn):
    """Generalised advantage estimation from a critic's values, whitened over the batch."""

    def __init__(self, gamma: float = 1.0, lam: float = 1.0) -> None:
        self.gamma = fraction("gamma", gamma)
        self.lam = fraction("lam", lam)

    def compute(self, token_level_rewards: Tensor, values: Tensor, action_mask: Tensor) -> TokenOutput:
        advantages = _gae(token_level_rewards, values, action_mask, self.gamma, self.lam)
        return {"advantages": masked_whiten(advantages, action_mask), "returns": advantages + values}, {}


@ADVANTAGE_FN.register_module("reinforceplusplus")
class REINFORCEPLUSPLUSAdvantageFn(TokenAdvantageFn):
    """The discounted return, whitened over the batch."""

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = fraction("gamma", gamma)

    def compute(self, token_level_rewards: Tensor, action_mask: Tensor) -> TokenOutput:
        returns = _discounted_returns(token_level_rewards, action_mask, self.gamma)
        return {"advantages": masked_whiten(returns, action_mask), "returns": returns}, {}


@ADVANTAGE_FN.register_module("remax")
class REMAXAdvantageFn(TokenAdvantageFn):
    """The return, less the reward of the greedy reply."""

    def compute(self, token_level_rewards: Tensor, reward_baselines: Tensor, action_mask: Tensor) -> TokenOutput:
        returns = _discounted_returns(token_level_rewards, action_mask, 1.0)
        return {"advantages": returns - reward_baselines[:, None], "returns": returns}, {}
