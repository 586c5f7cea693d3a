"""Policy losses: functions of the whole batch, `(logprob, ...) -> (loss, metrics)`."""

from ding_llm.policies.masked import aggregate_loss, log_ratio, masked_mean, masked_sum, masked_whiten

from .base import POLICY_LOSS_FN, PolicyLossFn, PolicyLossFnMeta
from .check import check_loss
from .dpo import DPOLossFn
from .gspo import GSPOLossFn
from .mix import MIXCHORDPolicyLossFn, MIXPolicyLossFn, mu_schedule_function
from .ppo import PPOPolicyLossFn
from .rec import RECPolicyLossFn
from .sapo import SAPOPolicyLossFn
from .sft import SFTISLossFn, SFTLossFn, SFTPhiLossFn, phi_function
from .value import value_loss
from .weighted import CISPOPolicyLossFn, ImportanceSamplingLossFn, OPMDPolicyLossFn, TOPRPolicyLossFn, sPPOPolicyLossFn

__all__ = [
    "POLICY_LOSS_FN",
    "CISPOPolicyLossFn",
    "DPOLossFn",
    "GSPOLossFn",
    "ImportanceSamplingLossFn",
    "MIXCHORDPolicyLossFn",
    "MIXPolicyLossFn",
    "OPMDPolicyLossFn",
    "PPOPolicyLossFn",
    "PolicyLossFn",
    "PolicyLossFnMeta",
    "RECPolicyLossFn",
    "SAPOPolicyLossFn",
    "SFTISLossFn",
    "SFTLossFn",
    "SFTPhiLossFn",
    "TOPRPolicyLossFn",
    "aggregate_loss",
    "check_loss",
    "log_ratio",
    "masked_mean",
    "masked_sum",
    "masked_whiten",
    "mu_schedule_function",
    "phi_function",
    "sPPOPolicyLossFn",
    "value_loss",
]
