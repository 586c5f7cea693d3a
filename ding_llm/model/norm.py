"""RMSNorm in fewer passes over memory than transformers makes, and with less kept for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .first_order import refuse_create_graph

# Each is `weight * x / sqrt(mean(x ** 2) + variance_epsilon)`.
_FAMILIES = (
    "Llama",
    "Mistral",
    "Mixtral",
    "SmolLM3",
    "Granite",
    "Olmo2",
    "Phi3",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
)


def use_fused_norms(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer).__name__.removesuffix("RMSNorm") in _FAMILIES and _agrees(layer):
            layer.forward = partial(rms_norm, layer)


def _agrees(layer: Any) -> bool:
    """Guards against a release of transformers that changes a listed class."""
    if not hasattr(layer, "variance_epsilon"):
        return False
    x = torch.linspace(-0.01, 0.02, len(layer.weight), device=layer.weight.device)[None]
    return torch.allclose(rms_norm(layer, x), layer(x), rtol=1e-4)


def rms_norm(layer: Any, x: Tensor) -> Tensor:
    weight, eps = layer.weight, layer.variance_epsilon
    if not x.is_cpu:
        return nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
    if not x.dtype == weight.dtype == torch.float32:
        return type(layer).forward(layer, x)
    return _Norm.apply(x, weight, eps) if torch.is_grad_enabled() else normed(x, weight, _scale(x, eps))


def normed(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (x * scale).mul_(weight)


def _scale(x: Tensor, eps: float) -> Tensor:
    if x.stride(-1) != 1:  # Across rows, torch's norm is not vectorised.
        return (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()
    size = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(size, eps).addcmul_(size, size, value=1 / x.shape[-1]).rsqrt_()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _scale(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return normed(x, weight, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        x, weight, scale = ctx.saved_tensors
        # On a CPU only LayerNorm has a fused kernel. Given a mean of 0, it differs just by the mean's own gradient.
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad.contiguous(),
            x.contiguous(),
            weight.shape,
            torch.zeros_like(scale),
            scale.contiguous(),
            weight,
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        return d_x.addcmul_((grad @ weight)[..., None], scale, value=1 / len(weight)), d_weight, None
