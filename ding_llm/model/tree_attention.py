"""Attention over a prefix tree in plain torch: the reference for `cpu/tree_attention` and `gpu/tree_attention`."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .attention import Attend, Mask, Settings
from .autograd import refuse_create_graph
from .cpu import flash_attention
from .image_marks import has_images
from .prefix_tree import PrefixTree
from .upload import upload

# Queries per call. Small blocks waste less on masked pairs; large ones launch fewer kernels.
_BLOCK = {"cpu": 128, "cuda": 1024}
# The layers share the blocks' masks, up to a size that keeps memory linear in the tokens.
_KEPT_KEYS_PER_QUERY = 1024
# Not cuDNN's kernel, which plans anew for each shape: hardly two calls here have the same one.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def tree_attend(tree: PrefixTree, start: int, device: torch.device) -> Attend:
    """Differentiable attention in which each node from `start` on sees itself and its ancestors. All have keys."""
    blocks = TreeBlocks(tree, np.arange(start, len(tree)), device)
    return lambda layer, query, key, value, settings: _TreeAttention.apply(
        query, key, value, settings.sinks, blocks, settings
    )


class Sight(NamedTuple):
    """What some nodes see under a mask: each the node `last` and its ancestors, back to the position `oldest`."""

    last: np.ndarray
    oldest: np.ndarray

    @classmethod
    def of(cls, tree: PrefixTree, nodes: np.ndarray, mask: Mask) -> "Sight":
        last = tree.image_ends()[nodes] - 1 if mask.whole_images and has_images(tree.tokens) else nodes
        assert last[-1] == nodes[-1], "A pass must hold its images whole."
        return cls(last, mask.oldest(tree.positions[nodes]))


class _Layout(NamedTuple):
    """The blocks for one mask. `last` and `oldest` are those of a `Sight`."""

    last: Tensor
    oldest: Tensor
    blocks: list[tuple[slice, Tensor]]
    keeps_biases: bool


class TreeBlocks:
    """Splits some nodes of a tree into blocks of queries, each with only the keys that it may need."""

    def __init__(self, tree: PrefixTree, nodes: np.ndarray, device: torch.device) -> None:
        self._tree = tree
        self._nodes = nodes
        self._device = device
        self._end = upload(tree.end, device)
        self._positions = upload(tree.positions, device)
        self._layouts: dict[Mask, _Layout] = {}
        self._biases: dict[tuple[Mask, int, int], Tensor] = {}

    def with_biases(self, query: Tensor, key: Tensor, mask: Mask) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each block's span of the queries, the nodes of its keys, and its bias."""
        if mask not in self._layouts:
            self._layouts[mask] = self._lay_out(mask)
        layout = self._layouts[mask]
        group = query.shape[1] // key.shape[1]
        for span, keys in layout.blocks:
            bias = self._biases.get((mask, group, span.start))
            if bias is None:
                last, oldest = layout.last[span, None], layout.oldest[span, None]
                visible = (keys <= last) & (last < self._end[keys]) & (oldest <= self._positions[keys])
                bias = as_bias(visible[None], group, query.dtype)
                if layout.keeps_biases:
                    self._biases[mask, group, span.start] = bias
            yield span, keys, bias

    def _lay_out(self, mask: Mask) -> _Layout:
        tree, device = self._tree, self._device
        last, oldest = Sight.of(tree, self._nodes, mask)
        size = _BLOCK[device.type]
        blocks = []
        pairs = 0
        for start in range(0, len(last), size):
            span = slice(start, start + size)
            stop = last[span][-1] + 1
            keys = np.flatnonzero((tree.end[:stop] > last[start]) & (tree.positions[:stop] >= oldest[span].min()))
            blocks.append((span, upload(keys, device)))
            pairs += len(last[span]) * len(keys)
        return _Layout(upload(last, device), upload(oldest, device), blocks, pairs <= _KEPT_KEYS_PER_QUERY * len(last))


def attend_folded(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, settings: Settings) -> Tensor:
    """Attention within each of B blocks. Query [B, kv heads, G * Q, D], key and value [B, K, kv heads, D].

    The G heads that share a key head count as more queries of it, so keys are never repeated.
    """
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if not settings.has_plain_softmax:
        with torch.autocast(query.device.type, enabled=False):
            return (_weights(query.float(), key.float(), bias, settings) @ value.float()).to(value.dtype)
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, key, value, bias, scale=settings.scale)


def _weights(query: Tensor, key: Tensor, bias: Tensor, settings: Settings) -> Tensor:
    """The softmax, written out, as torch's kernels take no cap and no sinks."""
    blocks, kv_heads, rows, head_size = query.shape
    scores = query @ key.mT * (settings.scale or head_size**-0.5)
    if settings.cap:
        scores = settings.cap * torch.tanh(scores / settings.cap)
    scores = scores + bias
    if settings.sinks is None:
        return scores.softmax(-1)
    sinks = settings.sinks.float().view(kv_heads, -1, 1)
    sinks = sinks.repeat_interleave(rows // sinks.shape[1], 1).expand(blocks, -1, -1, -1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def fold(query: Tensor, kv_heads: int) -> Tensor:
    """[B, Q, heads, D] -> [B, kv heads, G * Q, D]."""
    return query.transpose(1, 2).reshape(len(query), kv_heads, -1, query.shape[-1]).contiguous()


def unfold(output: Tensor, heads: int) -> Tensor:
    """[B, kv heads, G * Q, D] -> [B, Q, heads, D]."""
    return output.reshape(len(output), heads, -1, output.shape[-1]).transpose(1, 2)


def as_bias(visible: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """Turns which query sees which key [B, Q, K] into the [B, 1, G * Q, K] that is added to the scores."""
    blocks, queries, keys = visible.shape
    aligned = (keys + 15) // 16 * 16  # CUDA's fused kernel would copy a bias whose rows are not aligned.
    bias = torch.zeros((blocks, group, queries, aligned), dtype=dtype, device=visible.device)[..., :keys]
    return bias.masked_fill_(~visible[:, None], -torch.inf).view(blocks, 1, -1, keys)


def _block(query: Tensor, key: Tensor, value: Tensor, span: slice, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One block's arguments for `attend_folded`."""
    return fold(query[None, span], key.shape[1]), key.index_select(0, keys)[None], value.index_select(0, keys)[None]


class _TreeAttention(torch.autograd.Function):
    """Gathers each block's keys again in the backward pass. Keeping them would take memory quadratic in length."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        blocks: TreeBlocks,
        settings: Settings,
    ) -> Tensor:
        """`sinks` are those of the settings, where autograd would not find them."""
        output = query.new_empty(query.shape)
        log_sum_exps = []
        for span, keys, bias in blocks.with_biases(query, key, settings.mask):
            q, k, v = _block(query, key, value, span, keys)
            if flash_attention.serves(query) and settings.has_plain_softmax:
                folded, log_sum_exp = flash_attention.forward(q, k, v, bias, settings.scale)
                log_sum_exps.append(log_sum_exp)
            else:
                folded = attend_folded(q, k, v, bias, settings)
            output[span] = unfold(folded, query.shape[1])[0]
        ctx.save_for_backward(query, key, value, sinks, output, *log_sum_exps)
        ctx.blocks, ctx.settings = blocks, settings._replace(sinks=None)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        query, key, value, sinks, output, *log_sum_exps = ctx.saved_tensors
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()  # Its gradient gathers here, over the blocks.
        settings = ctx.settings._replace(sinks=sinks)
        d_query = torch.empty_like(query)
        d_key, d_value = torch.zeros((2, *key.shape), dtype=torch.float32, device=key.device)
        for index, (span, keys, bias) in enumerate(ctx.blocks.with_biases(query, key, settings.mask)):
            q, k, v = _block(query, key, value, span, keys)
            grad = fold(grads[0][None, span], key.shape[1])
            if log_sum_exps:
                folded = fold(output[None, span], key.shape[1])
                dq, dk, dv = flash_attention.backward(grad, q, k, v, bias, settings.scale, folded, log_sum_exps[index])
            else:
                dq, dk, dv = _block_gradients(grad, q, k, v, bias, settings)
            d_query[span] = unfold(dq, query.shape[1])[0]
            d_key.index_add_(0, keys, dk[0].float())
            d_value.index_add_(0, keys, dv[0].float())
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None if sinks is None else sinks.grad, None, None


def _block_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, settings: Settings
) -> list[Any]:
    """The gradients of query, key and value, by running `attend_folded` again. That of any sinks is added to them."""
    query, key, value = (tensor.detach().requires_grad_() for tensor in (query, key, value))
    with torch.enable_grad():
        torch.autograd.backward(attend_folded(query, key, value, bias, settings), grad)
    return [query.grad, key.grad, value.grad]
