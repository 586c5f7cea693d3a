"""RMSNorm in fewer passes over memory than transformers makes, and with less kept for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .cpu.norm import cpu_rms_norm

# Each is `weight * x / sqrt(mean(x ** 2) + variance_epsilon)`.
_FAMILIES = (
    *("Llama", "SmolLM3", "Granite", "Olmo2", "Olmo3", "Phi3"),
    *("Mistral", "Mixtral", "Ministral", "Ministral3"),
    *("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"),
    *("Glm", "Glm4", "Glm4Moe"),
)


def use_fused_norms(module: nn.Module) -> None:
    """Makes each norm of a listed family run `rms_norm`."""
    for layer in module.modules():
        if is_fusable(layer) and _agrees(layer):
            layer.forward = partial(rms_norm, layer)


def is_fusable(layer: nn.Module) -> bool:
    return type(layer).__name__.removesuffix("RMSNorm") in _FAMILIES


def _agrees(layer: Any) -> bool:
    """Compares `rms_norm` with the layer, in case a release of transformers has changed a listed class."""
    if not hasattr(layer, "variance_epsilon"):
        return False
    x = torch.linspace(-0.01, 0.02, len(layer.weight), device=layer.weight.device)[None]
    return torch.allclose(rms_norm(layer, x), layer(x), rtol=1e-4)


def rms_norm(layer: Any, x: Tensor) -> Tensor:
    """What `layer(x)` computes, by the best kernel for the device."""
    weight, eps = layer.weight, layer.variance_epsilon
    if not x.is_cpu:
        return nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
    if x.dtype == weight.dtype == torch.float32:
        return cpu_rms_norm(x, weight, eps)
    return type(layer).forward(layer, x)
