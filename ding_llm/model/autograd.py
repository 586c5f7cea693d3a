"""Helpers for the backward passes that we write ourselves."""

import torch
from torch import Tensor, nn

from ding_llm.errors import InputError


def refuse_create_graph() -> None:
    """Raises in a backward pass that is to be differentiated. With `once_differentiable`, that can pass unnoticed."""
    if torch.is_grad_enabled():
        raise InputError(
            "The fast path has no second derivatives. Leave out create_graph=True, or set model.fast_path=false and "
            "run the model inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )


def has_plain_gradient(weight: Tensor) -> bool:
    """Whether `weight.grad` exists, is not sharded, and has no hook that must see what is added to it."""
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks  # noqa: SLF001
    return type(weight) is nn.Parameter and weight.grad is not None and not has_hooks


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """`weight.grad`, if this backward pass may add to it directly. That saves a tensor of the weight's size."""
    # False inside `torch.autograd.grad`, which needs the gradient returned.
    if has_plain_gradient(weight) and torch.autograd._is_checkpoint_valid():  # noqa: SLF001
        return weight.grad
    return None
