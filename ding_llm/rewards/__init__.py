"""Reward functions, and the adapter that calls them."""

from .function import REWARD_FN
from .judge import Judge
from .model import RewardModel
from .numeric import numeric_reward
from .scorer import Scorer
from .symbolic import math_verify_reward
from .text import FormatReward, LengthReward, exact_match

__all__ = [
    "REWARD_FN",
    "FormatReward",
    "Judge",
    "LengthReward",
    "RewardModel",
    "Scorer",
    "exact_match",
    "math_verify_reward",
    "numeric_reward",
]
