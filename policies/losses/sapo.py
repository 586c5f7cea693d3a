"""SAPO: a smooth gate in place of PPO's clip."""

from typing import Any

import torch
from torch import Tensor

from ding_llm.policies.masked import log_ratio, select

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput


@POLICY_LOSS_FN.register_module("sapo")
class SAPOPolicyLossFn(BuiltinLoss):
    """-A f, where the gate f gives a gradient of weight 1 on-policy, which fades away from it.

    Without `paper_gradient` it is Trinity-RFT's -A sg(f) logprob, whose weight grows with r.
    """

    def __init__(
        self,
        backend: str = "verl",
        tau_pos: float = 1.0,
        tau_neg: float = 1.05,
        loss_agg_mode: str = "token-mean",
        paper_gradient: bool = True,
    ) -> None:
        super().__init__(backend, loss_agg_mode)
        if not 0 < tau_pos <= tau_neg:
            raise ValueError("tau_pos must be above 0, and tau_neg at least tau_pos.")
        self.tau_pos = tau_pos
        self.tau_neg = tau_neg
        self.paper_gradient = paper_gradient

    def soft_gate_function(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        tau = torch.where(advantages > 0, ratio.new_tensor(self.tau_pos), ratio.new_tensor(self.tau_neg))
        return 4 / tau * (tau * (ratio - 1)).sigmoid()

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        advantages = select(advantages, action_mask)
        log_ratios = log_ratio(logprob, old_logprob, action_mask)
        ratio = log_ratios.exp()
        gate = self.soft_gate_function(ratio, advantages)
        terms = -advantages * (gate if self.paper_gradient else gate.detach() * logprob)
        metrics = {"ppo_kl": -log_ratios, "avg_soft_gate": gate, "avg_ratio": ratio, "pos_adv_frac": advantages > 0}
        return self.finish("sapo_loss", terms, action_mask, **metrics)

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {"tau_pos": 1.0, "tau_neg": 1.05, "loss_agg_mode": "token-mean"}
