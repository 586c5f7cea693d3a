"""Direct preference optimisation."""

from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from ding_llm.errors import InputError
from ding_llm.policies.masked import masked_sum, metric

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput


@POLICY_LOSS_FN.register_module("dpo")
class DPOLossFn(BuiltinLoss):
    """-log sigmoid of the margin between a chosen row and the rejected row that follows it, averaged over pairs."""

    rows_per_unit = 2

    def __init__(self, backend: str = "verl", beta: float = 0.1, label_smoothing: float = 0.0) -> None:
        super().__init__(backend)
        if beta <= 0 or not 0 <= label_smoothing < 0.5:
            raise ValueError("beta must be above 0, and label_smoothing at least 0 and below 0.5.")
        self.beta = beta
        self.label_smoothing = label_smoothing

    def __call__(self, logprob: Tensor, ref_logprob: Tensor, action_mask: Tensor, **kwargs: Any) -> LossOutput:
        rewards = self.beta * masked_sum(logprob - ref_logprob, action_mask, axis=1)
        rows = len(rewards) if self.whole_size is None else self.whole_size.rows
        if rows % 2:
            raise InputError(f"DPO needs pairs of rows, chosen then rejected, but the batch has {rows} rows.")
        chosen, rejected = rewards[0::2], rewards[1::2]
        margin = chosen - rejected
        pairs = max(rows // 2, 1)
        terms = -(1 - self.label_smoothing) * logsigmoid(margin) - self.label_smoothing * logsigmoid(-margin)
        per_pair = {
            "dpo_loss": terms,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "accuracy_mean": margin > 0,
        }
        return terms.sum() / pairs, {name: metric(values.sum()) / pairs for name, values in per_pair.items()}
