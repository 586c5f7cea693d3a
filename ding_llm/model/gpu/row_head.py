"""From hidden states to log-probs, a chunk of rows at a time, with logits that are never rounded to bf16."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ding_llm.model.autograd import gradient_buffer, refuse_create_graph
from ding_llm.model.head import Head

# Uncompiled, the element-wise work holds several copies of a chunk.
LOGITS_PER_CHUNK = {"compiled": 1 << 28, "eager": 1 << 26}


@dataclass
class RowHead(Head):
    """The GPU's `Head`. It splits the rows into chunks, where the other splits the vocabulary."""

    compiled: bool = False

    def _chunked_logprobs(self, hidden: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        return _RowLogprobs.apply(hidden, self.linear.weight, self.linear.bias, targets, temperature, self)

    def chunks(self, *by_row: Tensor) -> list[tuple[Tensor, ...]]:
        """Splits tensors into even chunks of rows. They are copies, as compiled code tells views apart."""
        limit = LOGITS_PER_CHUNK["compiled" if self.compiled else "eager"]
        rows = len(by_row[0])
        count = min(math.ceil(rows * len(self.linear.weight) / limit), rows)
        split = [[chunk.detach().clone() for chunk in tensor.tensor_split(count)] for tensor in by_row]
        return list(zip(*split, strict=True))

    def fused(self, function: Callable[..., Any], rows: int) -> Callable[..., Any]:
        """`function`, compiled if this head is."""
        if not self.compiled or rows == 1:  # torch would compile again for a size of 1.
            return function
        from .compiled import call_compiled

        return partial(call_compiled, function)


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with a result that is not rounded to the operands' dtype. Only CUDA has a kernel for that."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


def finished_logits(product: Tensor, bias: Tensor | None, scale: float, cap: float | None) -> Tensor:
    """The logits, from the product of the hidden states and the head's weight."""
    logits = (product if bias is None else product + bias) * scale
    return torch.tanh(logits / cap) * cap if cap else logits


def _row_statistics(
    product: Tensor, bias: Tensor | None, scale: float, cap: float | None, targets: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-prob of its target, its entropy and its log-sum-exp."""
    scaled = finished_logits(product, bias, scale, cap) / temperature
    lse = scaled.logsumexp(-1, keepdim=True)
    logprobs = scaled - lse
    logprob = scaled.gather(-1, targets[:, None]) - lse
    return logprob[:, 0], -(logprobs.exp() * logprobs).sum(-1), lse[:, 0]


def _product_gradient(
    product: Tensor,
    bias: Tensor | None,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
    targets: Tensor,
    temperature: Tensor,
    lse: Tensor,
    entropy: Tensor,
    d_logprob: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    logits = finished_logits(product, bias, scale, cap)
    logprobs = logits / temperature - lse[:, None]
    is_target = torch.arange(product.shape[1], device=product.device) == targets[:, None]
    # d logprob / d z = onehot - p, and d entropy / d z = -p (log p + entropy).
    coefficient = d_logprob[:, None] + d_entropy[:, None] * (logprobs + entropy[:, None])
    gradient = (is_target * d_logprob[:, None] - logprobs.exp() * coefficient) * (scale / temperature)
    if cap:
        gradient = gradient * (1 - (logits / cap).square())
    return gradient.to(dtype)


class _RowLogprobs(torch.autograd.Function):
    """Computes each chunk's logits again in the backward pass, so only one chunk's are ever held."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: Tensor,
        head: RowHead,
    ) -> tuple[Tensor, Tensor]:
        matrix = weight.to(hidden.dtype)
        results = []
        settings = None if bias is None else bias.detach(), head.scale, head.cap
        for states, *by_row in head.chunks(hidden, targets, temperature):
            statistics = head.fused(_row_statistics, len(states))
            results.append(statistics(fp32_product(states, matrix.T), *settings, *by_row))
        logprob, entropy, lse = (torch.cat(chunks) for chunks in zip(*results, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, temperature, lse, entropy)
        ctx.head = head
        return logprob, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        hidden, weight, bias, *saved = ctx.saved_tensors
        head = ctx.head
        matrix = weight.to(hidden.dtype)
        d_hidden = []
        settings = None if bias is None else bias.detach(), head.scale, head.cap, hidden.dtype
        d_weight = buffer = None
        if ctx.needs_input_grad[1]:
            buffer = gradient_buffer(weight)
            d_weight = torch.zeros_like(weight) if buffer is None else buffer
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for states, *by_row in head.chunks(hidden, *saved, *grads):
            gradient = head.fused(_product_gradient, len(states))
            d_product = gradient(fp32_product(states, matrix.T), *settings, *by_row)
            d_hidden.append(d_product @ matrix)
            if d_weight is not None:
                _add_product(d_weight, d_product.T, states)
            if d_bias is not None:
                d_bias += d_product.sum(0, dtype=torch.float32)
        return torch.cat(d_hidden), d_weight if buffer is None else None, d_bias, None, None, None
