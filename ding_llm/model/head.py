"""From hidden states to log-probs, a chunk of the vocabulary at a time, so that the logits are never held."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .autograd import gradient_buffer, refuse_create_graph
from .cpu.linear import product, weight_gradient

# On a CPU, small enough for the cache, and for the gaps that the layers have left in the heap.
LOGITS_PER_CHUNK = {"cpu": 1 << 20, "cuda": 1 << 26}
# With fewer rows or columns, a product would mostly wait for memory.
_MIN_CHUNK_WIDTH = 64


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
        if torch.is_autocast_enabled(device):
            hidden = hidden.to(torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            return self._chunked_logprobs(hidden, targets, temperature)

    def _chunked_logprobs(self, hidden: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        return _ChunkedLogprobs.apply(hidden, self.linear.weight, self.linear.bias, targets, self, temperature)


def head_of(module: Any) -> Head:
    """The head that a model's config describes."""
    config = module.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return Head(module.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))


def log_softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    # Some models forbid tokens with a logit of -inf, and 0 * -inf is NaN.
    return (logits.float() / temperature).log_softmax(-1).clamp(min=torch.finfo(torch.float32).min)


def rows_per_chunk(weight: Tensor) -> int:
    return max(LOGITS_PER_CHUNK[weight.device.type] // len(weight), _MIN_CHUNK_WIDTH)


def logprobs_of_logits(logits: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """The reference implementation of `Head.logprobs`, from whole logits."""
    logprobs = log_softmax(logits, temperature)
    return logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _chunk_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, span: slice) -> Tensor:
    bias = None if bias is None else bias[span].to(hidden.dtype)
    return head.finish(product(hidden, weight[span].to(hidden.dtype), bias).float())


def _target_columns(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """The column [N, 1] of each target in a chunk, and whether it is in that chunk at all."""
    inside = (targets >= span.start) & (targets < span.stop)
    return torch.where(inside, targets - span.start, 0)[:, None], inside[:, None]


class _ChunkedLogprobs(torch.autograd.Function):
    """A softmax in chunks: each is shifted by its own maximum, and their sums are brought to one scale at the end."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        columns = LOGITS_PER_CHUNK[hidden.device.type] // len(hidden)
        width = max(columns // _MIN_CHUNK_WIDTH, 1) * _MIN_CHUNK_WIDTH
        spans = [slice(start, start + width) for start in range(0, len(weight), width)]
        shape = len(spans), len(hidden), 1
        maxima, sums, weighted_sums, chosen = hidden.new_empty((4, *shape), dtype=torch.float32)
        for index, span in enumerate(spans):
            logits = _chunk_logits(hidden, weight, bias, head, span)
            maxima[index] = logits.amax(-1, keepdim=True)
            shifted = logits.sub_(maxima[index]).div_(temperature)
            chosen[index] = shifted.gather(-1, _target_columns(targets, span)[0])
            exps = shifted.exp()
            sums[index] = exps.sum(-1, keepdim=True)
            weighted_sums[index] = exps.mul_(shifted).sum(-1, keepdim=True)
        offsets = (maxima - maxima.amax(0)) / temperature
        offsets -= (offsets.exp() * sums).sum(0).log()  # Now a shifted logit plus its offset is a log-prob.
        logprob = (chosen + offsets)[..., 0].gather(0, targets[None] // width)[0]
        entropy = -(offsets.exp() * (weighted_sums + offsets * sums)).sum((0, 2))
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, maxima, offsets)
        ctx.settings = head, temperature, spans
        ctx.set_materialize_grads(False)
        return logprob, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        hidden, weight, bias, targets, entropy, maxima, offsets = ctx.saved_tensors
        head, temperature, spans = ctx.settings
        d_logprob, d_entropy = (None if grad is None else grad[:, None] * head.scale / temperature for grad in grads)
        if d_logprob is None:
            d_logprob = torch.zeros_like(maxima[0])
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = buffer = None
        if ctx.needs_input_grad[1]:
            buffer = gradient_buffer(weight)
            d_weight = torch.zeros_like(weight) if buffer is None else buffer
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for index, span in enumerate(spans):
            logits = _chunk_logits(hidden, weight, bias, head, span)
            cap_derivative = 1 - (logits / head.cap).square_() if head.cap else None
            logprobs = logits.sub_(maxima[index]).div_(temperature).add_(offsets[index])
            # d logprob / d z = onehot - p, and d entropy / d z = -p (log p + entropy).
            coefficient = d_logprob
            if d_entropy is not None:
                coefficient = (logprobs + entropy[:, None]).mul_(d_entropy).add_(coefficient)
            columns, inside = _target_columns(targets, span)
            d_logits = logprobs.exp_().mul_(-coefficient).scatter_add_(-1, columns, d_logprob * inside)
            if cap_derivative is not None:
                d_logits.mul_(cap_derivative)
            if d_bias is not None:
                d_bias[span] = d_logits.sum(0)
            d_logits = d_logits.to(hidden.dtype)
            d_hidden += product(d_logits, weight[span].to(hidden.dtype).T)
            if d_weight is not None:
                d_weight[span] += weight_gradient(d_logits, hidden)
        return d_hidden.to(hidden.dtype), d_weight if buffer is None else None, d_bias, None, None, None
