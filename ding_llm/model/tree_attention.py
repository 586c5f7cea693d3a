"""Attention over a prefix tree in plain torch: the reference for `cpu/tree_attention` and `gpu/tree_attention`."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .attention import Attend
from .autograd import refuse_create_graph
from .cpu import flash_attention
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
    return lambda layer, query, key, value, scale, window: _TreeAttention.apply(
        query, key, value, blocks, scale, window
    )


class TreeBlocks:
    """Splits some nodes of a tree into blocks of queries, each with only the keys that it may need."""

    def __init__(self, tree: PrefixTree, nodes: np.ndarray, device: torch.device) -> None:
        self._nodes = upload(nodes, device)
        self._end = upload(tree.end, device)
        self._positions = upload(tree.positions, device)
        self._blocks: list[tuple[slice, Tensor]] = []
        size = _BLOCK[device.type]
        pairs = 0
        for start in range(0, len(nodes), size):
            block = nodes[start : start + size]
            keys = np.flatnonzero(tree.end[: block[-1] + 1] > block[0])
            self._blocks.append((slice(start, start + size), upload(keys, device)))
            pairs += len(block) * len(keys)
        self._keeps_biases = pairs <= _KEPT_KEYS_PER_QUERY * len(nodes)
        self._biases: dict[tuple[int, int | None], Tensor] = {}

    def with_biases(self, query: Tensor, key: Tensor, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each block's span of the queries, the nodes of its keys, and its bias."""
        for span, keys in self._blocks:
            bias = self._biases.get((span.start, window))
            if bias is None:
                queries = self._nodes[span, None]
                visible = (keys <= queries) & (queries < self._end[keys])
                if window is not None:
                    visible &= self._positions[queries] - self._positions[keys] < window
                bias = as_bias(visible[None], query.shape[1] // key.shape[1], query.dtype)
                if self._keeps_biases:
                    self._biases[span.start, window] = bias
            yield span, keys, bias


def attend_folded(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """Attention within each of B blocks. Query [B, kv heads, G * Q, D], key and value [B, K, kv heads, D].

    The G heads that share a key head count as more queries of it, so keys are never repeated.
    """
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, key.transpose(1, 2), value.transpose(1, 2), bias, scale=scale)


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
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: TreeBlocks, scale: float | None, window: int | None
    ) -> Tensor:
        output = query.new_empty(query.shape)
        log_sum_exps = []
        for span, keys, bias in blocks.with_biases(query, key, window):
            q, k, v = _block(query, key, value, span, keys)
            if flash_attention.serves(query):
                folded, log_sum_exp = flash_attention.forward(q, k, v, bias, scale)
                log_sum_exps.append(log_sum_exp)
            else:
                folded = attend_folded(q, k, v, bias, scale)
            output[span] = unfold(folded, query.shape[1])[0]
        ctx.save_for_backward(query, key, value, output, *log_sum_exps)
        ctx.settings = blocks, scale, window
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        query, key, value, output, *log_sum_exps = ctx.saved_tensors
        blocks, scale, window = ctx.settings
        d_query = torch.empty_like(query)
        d_key, d_value = torch.zeros((2, *key.shape), dtype=torch.float32, device=key.device)
        for index, (span, keys, bias) in enumerate(blocks.with_biases(query, key, window)):
            q, k, v = _block(query, key, value, span, keys)
            grad = fold(grads[0][None, span], key.shape[1])
            if log_sum_exps:
                folded = fold(output[None, span], key.shape[1])
                dq, dk, dv = flash_attention.backward(grad, q, k, v, bias, scale, folded, log_sum_exps[index])
            else:
                q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
                with torch.enable_grad():
                    dq, dk, dv = torch.autograd.grad(attend_folded(q, k, v, bias, scale), (q, k, v), grad)
            d_query[span] = unfold(dq, query.shape[1])[0]
            d_key.index_add_(0, keys, dk[0].float())
            d_value.index_add_(0, keys, dv[0].float())
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None, None
