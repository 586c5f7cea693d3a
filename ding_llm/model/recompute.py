"""A gated MLP keeps four wide tensors for its backward pass. Two of them are cheap to make again from the others."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def recomputing_gates() -> saved_tensors_hooks:
    """In this block, autograd keeps neither `silu(gate)` nor its product with another tensor."""
    return saved_tensors_hooks(_pack, lambda make: make())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    node: Any = tensor.grad_fn
    if _is_silu(node):
        return cache(lambda: torch.nn.functional.silu(node._saved_self))
    if type(node).__name__ == "MulBackward0":
        (left, _), (right, _) = node.next_functions
        if left and right and (_is_silu(left) or _is_silu(right)):  # Only then does it hold both factors.
            return lambda: node._saved_self * node._saved_other
    return tensor.detach().detach


def _is_silu(node: Any) -> bool:
    return type(node).__name__ == "SiluBackward0"
