"""Muon: momentum whose matrix is made orthogonal before it is applied."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ding_llm.errors import fraction, positive

# Keller Jordan's quintic, which takes every singular value to about 1 in few iterations.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The typical root mean square of AdamW's update, before the learning rate (arXiv 2502.16982).
_ADAMW_RMS = 0.2
_SMALLEST_NORM = 1e-7


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so that it takes AdamW's learning rate.

    Unlike torch's, it also takes a stack of matrices, such as those of experts, and treats each by itself.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": fraction("momentum", momentum),
            "nesterov": nesterov,
            "ns_steps": int(positive("ns_steps", ns_steps)),
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(average, group["momentum"]) if group["nesterov"] else average
        scale = _ADAMW_RMS * math.sqrt(max(weight.shape[-2:]))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(_orthogonalized(direction, group["ns_steps"]), alpha=-group["lr"] * scale)


def _orthogonalized(matrices: Tensor, steps: int) -> Tensor:
    """Each matrix with its singular values near 1, by the Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:  # The Gram matrix of the short side is the smaller one.
        return _orthogonalized(matrices.mT, steps).mT
    linear, cubic, quintic = _COEFFICIENTS
    result = matrices / matrices.norm(dim=(-2, -1), keepdim=True).clamp(min=_SMALLEST_NORM)
    if result.is_cuda:  # Most CPUs are far slower in bf16.
        result = result.bfloat16()
    for _ in range(steps):
        gram = result @ result.mT
        result = linear * result + (cubic * gram + quintic * gram @ gram) @ result
    return result
