"""Recomputes cheap activations in the backward pass. They are over a third of what a layer would keep."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import silu

from .cpu.norm import is_norm_node, recompute_norm


def recomputing() -> saved_tensors_hooks:
    """In this block, autograd keeps no `silu(gate)`, no product with that, and no output of a fused norm."""
    return saved_tensors_hooks(_pack, lambda restore: restore())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that gives the tensor back, and that holds it only if it cannot be recomputed."""
    node: Any = tensor.grad_fn
    if _is(node, "ViewBackward0"):  # As torch's linear flattens its input.
        node = node.next_functions[0][0]
    recompute = _recomputation(node)
    if recompute is None:
        kept = tensor.detach()
        return lambda: kept.detach()
    shape = tensor.shape
    return cache(lambda: recompute().view(shape))


def _recomputation(node: Any) -> Callable[[], Tensor] | None:
    """How to get a node's output from the inputs that it keeps anyway."""
    if _is(node, "SiluBackward0"):
        return lambda: silu(node._saved_self)  # noqa: SLF001
    if is_norm_node(node):
        return lambda: recompute_norm(node)
    if _is(node, "MulBackward0"):
        factors = [factor for factor, _ in node.next_functions]
        # It holds both factors only if both need a gradient.
        if None not in factors and any(_is(factor, "SiluBackward0") for factor in factors):
            return lambda: node._saved_self * node._saved_other  # noqa: SLF001
    return None


def _is(node: Any, name: str) -> bool:
    return type(node).__name__ == name
