"""The embedding's gradient, without a new tensor of its size in every pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ding_llm.model.autograd import has_plain_gradient


@contextmanager
def sparse_gradient(embedding: nn.Module) -> Iterator[None]:
    """A lookup in this block adds only its own rows to the gradient. On a GPU, that would wait for the device."""
    if not (isinstance(embedding, nn.Embedding) and embedding.weight.is_cpu and has_plain_gradient(embedding.weight)):
        yield
        return
    was_sparse = embedding.sparse
    embedding.sparse = True
    try:
        yield
    finally:
        embedding.sparse = was_sparse
