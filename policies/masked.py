"""Reductions over the tokens that a mask selects. They select rather than multiply, as 0 * NaN is NaN."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ding_llm.errors import one_of

AGG_MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
# e^20 and its square fit in fp32, so a loss and the norm of its gradient stay finite.
MAX_EXPONENT = 20.0
_unread = ContextVar("unread", default=False)


@contextmanager
def unread_metrics(unread: bool = True) -> Iterator[None]:
    """Make `metric` skip its work, around a loss whose metrics are thrown away. Each would wait for the GPU."""
    token = _unread.set(unread)
    try:
        yield
    finally:
        _unread.reset(token)


def metric(value: Tensor) -> float:
    """A scalar tensor as a number; NaN under `unread_metrics`."""
    return torch.nan if _unread.get() else value.item()


def mean_metric(values: Tensor, mask: Tensor) -> float:
    """The mean of the selected values as a number. Under `unread_metrics` it is NaN, and is not computed."""
    return torch.nan if _unread.get() else masked_mean(values, mask).item()


def select(values: Tensor, mask: Tensor) -> Tensor:
    """`values` where the mask is set, 0 elsewhere."""
    return torch.where(mask.bool(), values, 0)


def masked_sum(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    return select(values, mask).sum(axis)


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The mean of the selected values, or 0 if there are none."""
    total = masked_sum(values, mask, axis)
    if not total.is_floating_point():
        total = total.double()
    count = mask.bool().expand(torch.broadcast_shapes(values.shape, mask.shape)).sum(axis)
    return total / count.clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor) -> Tensor:
    """The population variance of the selected values."""
    return masked_mean((values - masked_mean(values, mask)).square(), mask)


def masked_whiten(values: Tensor, mask: Tensor) -> Tensor:
    """The selected values at mean 0 and unbiased variance 1. Fewer than two give 0."""
    centred = select(values - masked_mean(values, mask), mask)
    variance = centred.square().sum() / (mask.bool().sum() - 1).clamp(min=1)
    return centred * (variance + 1e-8).rsqrt()


def check_agg_mode(mode: str) -> str:
    return one_of("loss_agg_mode", mode, AGG_MODES)


class BatchSize(NamedTuple):
    """The denominators of a batch's means."""

    rows: int
    tokens: Tensor
    """At least 1. It stays on the device, as reading it would wait for a GPU."""

    @classmethod
    def of(cls, mask: Tensor) -> "BatchSize":
        return cls(len(mask), mask.count_nonzero().clamp(min=1))


def aggregate_loss(
    values: Tensor,
    mask: Tensor,
    loss_agg_mode: str = "token-mean",
    normalizer: float | None = None,
    whole: BatchSize | None = None,
) -> Tensor:
    """One number from per-token terms [B, T]. Rows with an empty mask count among the B.

    If these are some rows of a batch of the size `whole`, it is their part of that batch's number.
    """
    rows, width = mask.shape
    if whole is not None:
        rows = whole.rows
    match check_agg_mode(loss_agg_mode):
        case "token-mean":
            return masked_mean(values, mask) if whole is None else masked_sum(values, mask) / whole.tokens
        case "seq-mean-token-sum":
            return masked_sum(values, mask) / max(rows, 1)
        case "seq-mean-token-mean":
            return masked_mean(values, mask, axis=1).sum() / max(rows, 1)
        case _:
            return masked_sum(values, mask) / (normalizer or max(width, 1))


def log_ratio(logprob: Tensor, other: Tensor, mask: Tensor) -> Tensor:
    """`logprob - other`, safe to exponentiate: bounded, and 0 off the mask."""
    return select(logprob - other, mask).clamp(-MAX_EXPONENT, MAX_EXPONENT)
