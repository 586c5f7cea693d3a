"""Gradients of the vocabulary's matrices, without a new tensor of their size in every pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def _has_plain_buffer(weight: Tensor) -> bool:
    watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return type(weight) is nn.Parameter and weight.grad is not None and not watched


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """Where a backward pass may add to the gradient directly. `torch.autograd.grad` needs it returned instead."""
    return weight.grad if _has_plain_buffer(weight) and torch.autograd._is_checkpoint_valid() else None


@contextmanager
def sparse_gradient(embedding: nn.Module) -> Iterator[None]:
    """A lookup in this block adds only its own rows to the gradient. On a GPU, that would wait for the device."""
    if not (isinstance(embedding, nn.Embedding) and embedding.weight.is_cpu and _has_plain_buffer(embedding.weight)):
        yield
        return
    before, embedding.sparse = embedding.sparse, True
    try:
        yield
    finally:
        embedding.sparse = before
