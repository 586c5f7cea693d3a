"""Reward functions, and the adapter that calls them."""

from .numeric import numeric_reward
from .scorer import REWARD_FN, Scorer

__all__ = ["REWARD_FN", "Scorer", "numeric_reward"]
