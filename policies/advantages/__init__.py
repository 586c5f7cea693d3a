"""Advantage functions: `fn(experiences) -> (experiences, metrics)`."""

from .base import ADVANTAGE_FN, AdvantageFn
from .grpo import GRPOGroupedAdvantage

__all__ = ["ADVANTAGE_FN", "AdvantageFn", "GRPOGroupedAdvantage"]
