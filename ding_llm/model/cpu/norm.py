"""RMSNorm in fp32 on a CPU, for which torch has no fused kernel."""

from typing import Any

import torch
from torch import Tensor

from ding_llm.model.autograd import refuse_create_graph


def cpu_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, eps)
    return _normed(x, weight, _inverse_rms(x, eps))


def is_norm_node(node: Any) -> bool:
    """Whether a node of autograd's graph is that of `cpu_rms_norm`."""
    return type(node).__name__ == "_RmsNormBackward"


def recompute_norm(node: Any) -> Tensor:
    """The norm's output, from what its node has saved."""
    return _normed(*node.saved_tensors)


def _normed(x: Tensor, weight: Tensor, inverse_rms: Tensor) -> Tensor:
    return (x * inverse_rms).mul_(weight)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    if x.stride(-1) != 1:  # Across rows, torch's norm is not vectorised.
        return (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse_rms = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        return _normed(x, weight, inverse_rms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        x, weight, inverse_rms = ctx.saved_tensors
        # LayerNorm has a fused kernel. Given a mean of 0, it differs just by the mean's own gradient.
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad.contiguous(),
            x.contiguous(),
            weight.shape,
            torch.zeros_like(inverse_rms),
            inverse_rms.contiguous(),
            weight,
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        return d_x.addcmul_((grad @ weight)[..., None], inverse_rms, value=1 / len(weight)), d_weight, None
