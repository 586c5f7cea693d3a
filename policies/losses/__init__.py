"""Policy losses: functions of the whole batch, `(logprob, ...) -> (loss, metrics)`."""

from ..masked import aggregate_loss, masked_mean, masked_sum
from .base import POLICY_LOSS_FN, PolicyLossFn, PolicyLossFnMeta
from .ppo import PPOPolicyLossFn

__all__ = [
    "POLICY_LOSS_FN",
    "PPOPolicyLossFn",
    "PolicyLossFn",
    "PolicyLossFnMeta",
    "aggregate_loss",
    "masked_mean",
    "masked_sum",
]
