"""From hidden states to log-probs, a chunk of rows at a time, so that the full logits are never held."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .linear import product

_LOGITS_PER_CHUNK = {"cpu": 1 << 23, "cuda": 1 << 26}


@dataclass
class Head:
    """A model's output layer: `cap * tanh(scale * linear(hidden) / cap)`, or without the cap."""

    linear: nn.Linear
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.linear(hidden).float())

    def finish(self, raw: Tensor) -> Tensor:
        """Scale and cap in place."""
        if self.scale != 1:
            raw.mul_(self.scale)
        return raw.div_(self.cap).tanh_().mul_(self.cap) if self.cap else raw

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and the entropy at its position. Both are differentiable. `temperature` is [N, 1]."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        weight, bias = self.linear.weight, self.linear.bias
        with torch.autocast(device, enabled=False):
            logprob, entropy = _ChunkedLogprobs.apply(hidden.to(dtype), weight, bias, targets, self, temperature)
        return logprob, entropy


def log_softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    # Some models forbid tokens with a logit of -inf, and 0 * -inf is NaN.
    return (logits.float() / temperature).log_softmax(-1).clamp(min=torch.finfo(torch.float32).min)


def rows_per_chunk(weight: Tensor) -> int:
    return max(_LOGITS_PER_CHUNK[weight.device.type] // len(weight), 1)


def logprobs_of_logits(logits: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """The plain twin of `Head.logprobs`."""
    logprobs = log_softmax(logits, temperature)
    return logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head) -> Iterator[tuple[slice, Tensor]]:
    rows = rows_per_chunk(weight)
    bias = None if bias is None else bias.to(hidden.dtype)
    for start in range(0, len(hidden), rows):
        span = slice(start, start + rows)
        yield span, head.finish(product(hidden[span], weight, bias).float())


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprob, entropy, peak, log_total = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(4))
        for span, logits in _chunks(hidden, weight.to(hidden.dtype), bias, head):
            peak[span] = logits.amax(-1)
            shifted = logits.sub_(peak[span, None]).div_(temperature[span])
            odds = shifted.exp()
            total = odds.sum(-1)
            log_total[span] = total.log()
            logprob[span] = shifted.gather(-1, targets[span, None])[:, 0] - log_total[span]
            entropy[span] = log_total[span] - odds.mul_(shifted).sum(-1) / total
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, peak, log_total)
        ctx.settings = head, temperature
        ctx.set_materialize_grads(False)
        return logprob, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, master, bias, targets, entropy, peak, log_total = ctx.saved_tensors
        head, temperature = ctx.settings
        d_logprob, d_entropy = (None if each is None else each[:, None] * head.scale / temperature for each in grads)
        d_logprob = torch.zeros_like(peak[:, None]) if d_logprob is None else d_logprob
        weight = master.to(hidden.dtype)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(master) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for span, logits in _chunks(hidden, weight, bias, head):
            slope = 1 - (logits / head.cap).square_() if head.cap else None
            logprobs = logits.sub_(peak[span, None]).div_(temperature[span]).sub_(log_total[span, None])
            # d logprob / d z = onehot - p, and d entropy / d z = -p (log p + entropy).
            pull = d_logprob[span]
            if d_entropy is not None:
                pull = (logprobs + entropy[span, None]).mul_(d_entropy[span]).add_(pull)
            d_logits = logprobs.exp_().mul_(-pull).scatter_add_(-1, targets[span, None], d_logprob[span])
            if slope is not None:
                d_logits.mul_(slope)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(hidden.dtype)
            d_hidden[span] = product(d_logits, weight.T)
            if d_weight is not None and d_weight.dtype == hidden.dtype:
                d_weight.addmm_(d_logits.T, hidden[span])
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden[span]
        return d_hidden, d_weight, d_bias, None, None, None
