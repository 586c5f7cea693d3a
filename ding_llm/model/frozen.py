"""Weights that do not train, held in bf16 or in 4 bits. The model computes as it would with them in fp32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ding_llm._core.log import logger
from ding_llm.errors import InputError, first_line

from .architecture import is_within, tower_names
from .layers import expert_weights


class FrozenLinear(nn.Linear):
    """A linear layer whose weight may be narrower than its input."""

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias)


class FrozenConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias)


class FrozenEmbedding(nn.Embedding):
    """Starts the residual stream in fp32. Gemma scales its embeddings."""

    scalar_embed_scale: float = 1.0

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids).float() * self.scalar_embed_scale


def hold_narrow(module: Any) -> None:
    """Keeps the large matrices of a model that was loaded in bf16 or nf4 as they are, and widens the rest to fp32.

    Towers are widened too: they cast their inputs to the dtype of their weights.
    """
    quantized = getattr(module, "is_loaded_in_4bit", False)
    if quantized:
        from .nf4 import compute_in_activation_dtype

        compute_in_activation_dtype(module)
    narrow = set()
    towers = tower_names(module)
    for name, layer in module.named_modules():
        if not is_within(name, towers) and (frozen_class := _frozen_class(layer)):
            layer.__class__ = frozen_class
            narrow.add(id(layer.weight))
        elif type(layer).__name__ == "Llama4TextExperts":  # Other experts cast their input themselves.
            layer.forward = partial(_in_dtype_of_experts, layer)
    narrow |= {id(weight) for weight in expert_weights(module)}
    _widen(module, keep=narrow)
    try:  # A trial run.
        with torch.no_grad():
            module(input_ids=torch.zeros((1, 2), dtype=torch.int64, device=module.device), use_cache=False)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # Some models multiply by a layer's weight without calling the layer.
        cause = f"{type(module).__name__} cannot run with narrow weights ({first_line(error)})"
        if quantized:
            raise InputError(f"{cause}. Set model.frozen_dtype=float32.") from error
        logger.warning("%s, so its frozen weights are held in float32.", cause)
        _widen(module, keep=set())


def _frozen_class(layer: nn.Module) -> type | None:
    if type(layer) is nn.Embedding or (isinstance(layer, nn.Embedding) and hasattr(layer, "scalar_embed_scale")):
        return FrozenEmbedding
    classes: dict[type, type] = {nn.Linear: FrozenLinear, Conv1D: FrozenConv1D}
    return classes.get(type(layer))


def _in_dtype_of_experts(experts: Any, x: Tensor) -> Tensor:
    output: Tensor = type(experts).forward(experts, x.to(experts.down_proj.dtype))
    return output.to(x.dtype)


def _widen(module: nn.Module, keep: set[int]) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype == torch.bfloat16 and id(tensor) not in keep:
            tensor.data = tensor.data.float()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type):
        return nn.functional.linear(x, weight, bias)
    product: Tensor = _WidenedProduct.apply(x, weight)
    return product if bias is None else product + bias


class _WidenedProduct(torch.autograd.Function):
    """Widens the weight again in the backward pass. Autograd would keep the wide copy of every layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return x @ weight.to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return grads[0] @ weight.to(grads[0].dtype), None
