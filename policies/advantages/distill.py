"""Advantages from a teacher's log-probs of the student's own tokens. They need no reward."""

from math import log

import torch
from torch import Tensor

from ding_llm.errors import fraction, positive
from ding_llm.policies.masked import MAX_EXPONENT, masked_sum

from .base import ADVANTAGE_FN, TokenAdvantageFn, TokenOutput


def _row_statistics(name: str, values: Tensor, mask: Tensor) -> dict[str, float]:
    sums = masked_sum(values, mask, axis=1)
    std = sums.std().item() if len(sums) > 1 else 0.0
    return {f"{name}/mean": sums.sum().item() / max(len(sums), 1), f"{name}/std": std}


def _output(advantages: Tensor, mask: Tensor, metrics: dict[str, float]) -> TokenOutput:
    mean = masked_sum(advantages, mask).item() / max(len(mask), 1)
    return {"advantages": advantages}, metrics | {"advantages/mean": mean}


@ADVANTAGE_FN.register_module("on_policy_distill")
class OnPolicyDistillAdvantage(TokenAdvantageFn):
    """The teacher's log-prob less the student's: the gradient of the reverse KL at each position."""

    def __init__(self, kl_coef: float = 1.0) -> None:
        self.kl_coef = kl_coef

    def compute(self, old_logprob: Tensor, teacher_logprobs: Tensor, action_mask: Tensor) -> TokenOutput:
        kl = old_logprob - teacher_logprobs
        return _output(-self.kl_coef * kl, action_mask, _row_statistics("kl", kl, action_mask))


@ADVANTAGE_FN.register_module("jsd")
class JSDAdvantage(TokenAdvantageFn):
    """Distillation by the Jensen-Shannon divergence, in which `lambda_coef` is the teacher's share of the mixture.

    It gives the divergence's gradient, divided by lambda (1 - lambda). Without `exact_gradient` it is Trinity-RFT's
    form, which rewards a token wherever the two models disagree, in either direction.
    """

    def __init__(
        self,
        lambda_coef: float = 0.5,
        kl_coef: float = 1.0,
        temperature: float = 1.0,
        chunk_size: int | None = None,
        exact_gradient: bool = True,
    ) -> None:
        """`chunk_size` is accepted from Trinity-RFT's configs. There is nothing large here to chunk."""
        self.lambda_coef = fraction("lambda_coef", lambda_coef)
        self.kl_coef = kl_coef
        self.temperature = positive("temperature", temperature)
        self.exact_gradient = exact_gradient

    def compute(self, old_logprob: Tensor, teacher_logprobs: Tensor, action_mask: Tensor) -> TokenOutput:
        share = self.lambda_coef
        log_ratio = (teacher_logprobs - old_logprob) / self.temperature
        if share == 0:
            divergence = -log_ratio
            gradient = log_ratio.clamp(max=MAX_EXPONENT).expm1()
        elif share == 1:
            divergence = gradient = log_ratio
        else:
            # The mixture's log-prob, less the student's.
            mixture = torch.logaddexp(log_ratio + log(share), log_ratio.new_tensor(log(1 - share)))
            divergence = share * log_ratio - mixture
            gradient = mixture / share
        metrics = _row_statistics("jsd", divergence, action_mask)
        if self.exact_gradient:
            metrics |= _row_statistics("kl", old_logprob - teacher_logprobs, action_mask)
        return _output(self.kl_coef * (gradient if self.exact_gradient else -divergence), action_mask, metrics)
