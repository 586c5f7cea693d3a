"""Scores a token within the set that the sampler kept for it, after top-p, top-k and min-p."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .autograd import gradient_buffer, refuse_create_graph
from .head import LOGITS_PER_CHUNK, Head, logprobs_of_logits
from .upload import upload


class KeptSets(NamedTuple):
    """A set of ids for each of some tokens."""

    counts: np.ndarray
    """0 stands for the whole vocabulary."""
    ids: np.ndarray
    """End to end."""

    @classmethod
    def join(cls, parts: Sequence["KeptSets"]) -> "KeptSets":
        return cls(np.concatenate([part.counts for part in parts]), np.concatenate([part.ids for part in parts]))

    @property
    def owners(self) -> np.ndarray:
        """For each id, the index of its token."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def where(self, chosen: np.ndarray) -> "KeptSets":
        """The sets of the tokens at which a mask is true."""
        return KeptSets(self.counts[chosen], self.ids[np.repeat(chosen, self.counts)])

    def split(self, size: int) -> Iterator["KeptSets"]:
        """The sets of this many tokens at a time."""
        offsets = np.concatenate([[0], self.counts.cumsum()])
        for start in range(0, len(self.counts), size):
            stop = min(start + size, len(self.counts))
            yield KeptSets(self.counts[start:stop], self.ids[offsets[start] : offsets[stop]])


def restricted(logits: Tensor, sets: KeptSets) -> Tensor:
    """Whole logits [N, vocabulary], with -inf outside each token's set."""
    if not len(sets.ids):
        return logits
    is_outside = upload(sets.counts[:, None] > 0, logits.device, torch.bool).repeat(1, logits.shape[1])
    is_outside.view(-1).index_fill_(0, upload(sets.owners * logits.shape[1] + sets.ids, logits.device), False)
    return logits.masked_fill(is_outside, -torch.inf)


def logprobs_in_sets(
    head: Head, hidden: Tensor, sets: KeptSets, targets: np.ndarray, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """What `Head.logprobs` gives, within sets of which none is empty. Only the sets' own logits are computed."""
    device = hidden.device
    owners = sets.owners
    columns = np.arange(len(owners)) - (sets.counts.cumsum() - sets.counts)[owners]
    target_columns = upload(columns[sets.ids == targets[owners]], device)
    owner, column, ids = upload(np.stack([owners, columns, sets.ids]), device)
    if torch.is_autocast_enabled(device.type):
        hidden = hidden.to(torch.get_autocast_dtype(device.type))
    with torch.autocast(device.type, enabled=False):
        logits = _PairProducts.apply(hidden, head.linear.weight, owner, ids)
        if head.linear.bias is not None:
            logits = logits + head.linear.bias.index_select(0, ids)
        logits = logits * head.scale
        if head.cap:
            logits = torch.tanh(logits / head.cap) * head.cap
        padded = logits.new_full((len(hidden), int(sets.counts.max())), -torch.inf).index_put((owner, column), logits)
        return logprobs_of_logits(padded, target_columns, temperature)


def _chunks(hidden: Tensor, *by_pair: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(LOGITS_PER_CHUNK[hidden.device.type] // hidden.shape[1], 1)
    return zip(*(values.split(size) for values in by_pair), strict=True)


class _PairProducts(torch.autograd.Function):
    """`hidden[owners[i]] @ weight[ids[i]]` for each i, in fp32. The gathered rows are held only a chunk at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, owners: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, owners, ids)
        products = []
        for owner, chunk_ids in _chunks(hidden, owners, ids):
            rows = weight.index_select(0, chunk_ids).to(hidden.dtype).float()
            products.append(rows.mul_(hidden.index_select(0, owner)).sum(1))
        return torch.cat(products)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        hidden, weight, owners, ids = ctx.saved_tensors
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = buffer = None
        if ctx.needs_input_grad[1]:
            buffer = gradient_buffer(weight)
            d_weight = torch.zeros_like(weight) if buffer is None else buffer
        for owner, chunk_ids, d_product in _chunks(hidden, owners, ids, grads[0][:, None]):
            d_hidden.index_add_(0, owner, d_product * weight.index_select(0, chunk_ids).to(hidden.dtype))
            if d_weight is not None:
                d_weight.index_add_(0, chunk_ids, (d_product * hidden.index_select(0, owner)).to(d_weight.dtype))
        return d_hidden.to(hidden.dtype), d_weight if buffer is None else None, None, None
