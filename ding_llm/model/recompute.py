"""Over a third of what a layer keeps for its backward pass is cheap to make again from the rest."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu

from .norm import normed


def recomputing() -> saved_tensors_hooks:
    """In this block, autograd keeps no `silu(gate)`, no product with that, and no output of a fused norm."""
    return saved_tensors_hooks(_pack, lambda make: make())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    node, shape = tensor.grad_fn, tensor.shape
    if _is(node, "ViewBackward0") and node is not None:  # As torch's linear flattens its input.
        node = node.next_functions[0][0]
    make = _recipe(node)
    return tensor.detach().detach if make is None else cache(lambda: make().view(shape))


def _recipe(node: Any) -> Callable[[], Tensor] | None:
    if _is(node, "SiluBackward0"):
        return lambda: silu(node._saved_self)
    if _is(node, "_NormBackward"):
        return lambda: normed(*node.saved_tensors)
    if _is(node, "MulBackward0"):
        factors = [each for each, _ in node.next_functions]
        # It holds both factors only if both need a gradient.
        if None not in factors and any(_is(each, "SiluBackward0") for each in factors):
            return lambda: node._saved_self * node._saved_other
    return None


def _is(node: Any, name: str) -> bool:
    return type(node).__name__ == name
