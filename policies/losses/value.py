"""The critic's loss."""

import torch
from torch import Tensor

from ding_llm.policies.masked import aggregate_loss, mean_metric, metric, select

from .base import LossOutput


def value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    action_mask: Tensor,
    cliprange_value: float = 0.5,
    loss_agg_mode: str = "token-mean",
) -> LossOutput:
    """Half the squared error, of the values or of those held near the old ones, whichever is larger."""
    values, old_values, returns = (select(tensor, action_mask) for tensor in (values, old_values, returns))
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - cliprange_value, old_values + cliprange_value) - returns).square()
    loss = aggregate_loss(torch.where(clipped > unclipped, clipped, unclipped), action_mask, loss_agg_mode) / 2
    return loss, {"vf_loss": metric(loss), "vf_clipfrac": mean_metric(clipped > unclipped, action_mask)}
