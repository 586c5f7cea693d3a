"""Advantage functions: `fn(experiences) -> (experiences, metrics)`, on a list or on a padded batch."""

from .base import ADVANTAGE_FN, AdvantageFn, GroupAdvantageFn, TokenAdvantageFn
from .batched import ASYMREAdvantageFn, GRPOAdvantageFn, OPMDAdvantageFn, RLOOAdvantageFn
from .distill import JSDAdvantage, OnPolicyDistillAdvantage
from .entropy_clip import ClipBAdvantageFn, ClipVAdvantageFn
from .episodes import GiGPOAdvantageFn, StepWiseGRPOAdvantageFn
from .grouped import (
    ASYMREGroupAdvantage,
    OPMDGroupAdvantage,
    RAFTAdvantageFn,
    RECGroupedAdvantage,
    REINFORCEGroupAdvantage,
)
from .grpo import GRPOGroupedAdvantage
from .returns import PPOAdvantageFn, REINFORCEPLUSPLUSAdvantageFn, REMAXAdvantageFn

__all__ = [
    "ADVANTAGE_FN",
    "ASYMREAdvantageFn",
    "ASYMREGroupAdvantage",
    "AdvantageFn",
    "ClipBAdvantageFn",
    "ClipVAdvantageFn",
    "GRPOAdvantageFn",
    "GRPOGroupedAdvantage",
    "GiGPOAdvantageFn",
    "GroupAdvantageFn",
    "JSDAdvantage",
    "OPMDAdvantageFn",
    "OPMDGroupAdvantage",
    "OnPolicyDistillAdvantage",
    "PPOAdvantageFn",
    "RAFTAdvantageFn",
    "RECGroupedAdvantage",
    "REINFORCEGroupAdvantage",
    "REINFORCEPLUSPLUSAdvantageFn",
    "REMAXAdvantageFn",
    "RLOOAdvantageFn",
    "StepWiseGRPOAdvantageFn",
    "TokenAdvantageFn",
]
