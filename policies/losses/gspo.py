"""GSPO: PPO's clip on one ratio per sequence."""

from typing import Any

import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.policies.masked import MAX_EXPONENT, masked_mean, metric, select

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput
from .ppo import clip_bounds

_MODE = "seq-mean-token-mean"
_CLIP_LOW, _CLIP_HIGH = 3e-4, 4e-4


@POLICY_LOSS_FN.register_module("gspo")
class GSPOLossFn(BuiltinLoss):
    """max(-A s, -A clip(s)), where s is the geometric mean of the row's ratios."""

    def __init__(
        self,
        backend: str = "verl",
        clip_range: float | None = None,
        clip_range_low: float | None = None,
        clip_range_high: float | None = None,
        loss_agg_mode: str = _MODE,
    ) -> None:
        super().__init__(backend, loss_agg_mode)
        if clip_range is None:
            clip_range_low = _CLIP_LOW if clip_range_low is None else clip_range_low
            clip_range_high = _CLIP_HIGH if clip_range_high is None else clip_range_high
        self.clip_range_low, self.clip_range_high = clip_bounds(clip_range, clip_range_low, clip_range_high)
        if loss_agg_mode != _MODE:
            logger.warning(
                "GSPO is defined with loss_agg_mode=%s. %s weighs the rows differently.", _MODE, loss_agg_mode
            )

    def __call__(
        self, logprob: Tensor, old_logprob: Tensor, action_mask: Tensor, advantages: Tensor, **kwargs: Any
    ) -> LossOutput:
        advantages = select(advantages, action_mask)
        log_ratios = select(logprob - old_logprob, action_mask)
        row_log_ratio = masked_mean(log_ratios.detach(), action_mask, axis=1)
        # The row's value with each token's own gradient, so that advantages may differ within a row.
        ratio = (log_ratios - log_ratios.detach() + row_log_ratio.clamp(-MAX_EXPONENT, MAX_EXPONENT)[:, None]).exp()
        unclipped = -advantages * ratio
        clipped = -advantages * ratio.clamp(1 - self.clip_range_low, 1 + self.clip_range_high)
        terms = torch.where(clipped > unclipped, clipped, unclipped)
        loss, metrics = self.finish("pg_loss", terms, action_mask, pg_clipfrac=clipped > unclipped, ppo_kl=-log_ratios)
        return loss, metrics | {"ppo_kl_seq": -metric(row_log_ratio.sum()) / max(len(row_log_ratio), 1)}

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {"clip_range_low": _CLIP_LOW, "clip_range_high": _CLIP_HIGH, "loss_agg_mode": _MODE}
