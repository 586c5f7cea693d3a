"""Attention over a prefix tree, plugged into transformers' models through their attention interface."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .prefix_tree import PrefixTree

# (layer, query [N, heads, D], key [N, kv heads, D], value, scale, sliding window) -> output [N, heads, D]
Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]

_NAME = "ding_llm"
# Queries per call. Small blocks waste less on masked pairs; large ones launch fewer kernels.
_BLOCK = {"cpu": 128, "cuda": 1024}
# Not cuDNN's kernel, which plans anew for each shape: hardly two calls here have the same one.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def install(module: Any) -> None:
    """Let a call of the model pass `ding_attend=`. Without it, the model behaves as before."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def forward(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
        attend = kwargs.pop("ding_attend", None)
        if attend is None:
            return sdpa_attention_forward(layer, query, key, value, mask, **kwargs)
        # Under autocast, rotary embeddings leave query and key in fp32.
        query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
        return attend(layer.layer_idx, query, key, value, kwargs.get("scaling"), kwargs.get("sliding_window"))[
            None
        ], None

    AttentionInterface.register(_NAME, forward)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    module.set_attn_implementation(_NAME)


def attend_blocks(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """Attention within each block: query [B, Q, heads, D], key and value [B, K, kv heads, D], visible [B, Q, K]."""
    blocks, queries, heads, _ = query.shape
    kv_heads = key.shape[2]
    # The heads that share a key head become more queries of it, so keys are never repeated.
    folded = query.transpose(1, 2).reshape(blocks, kv_heads, heads // kv_heads * queries, -1)
    mask = visible.repeat(1, heads // kv_heads, 1)[:, None]
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        output = scaled_dot_product_attention(folded, key.transpose(1, 2), value.transpose(1, 2), mask, scale=scale)
    return output.reshape(blocks, heads, queries, -1).transpose(1, 2)


class TreeBlocks:
    """Splits some nodes of a tree into blocks of queries, each with only the keys that it may need."""

    def __init__(self, tree: PrefixTree, nodes: np.ndarray, device: torch.device) -> None:
        self._nodes, self._end, self._positions = (
            torch.as_tensor(each, device=device) for each in (nodes, tree.end, tree.positions)
        )
        size = _BLOCK[device.type]
        self._blocks = []
        for start in range(0, len(nodes), size):
            first, last = nodes[start : start + size][[0, -1]]
            keys = np.flatnonzero(tree.end[: last + 1] > first)
            self._blocks.append((slice(start, start + size), torch.as_tensor(keys, device=device)))

    def each(self, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """A block's span of the queries, the nodes of its keys, and which query sees which key."""
        for span, keys in self._blocks:
            queries = self._nodes[span, None]
            visible = (keys <= queries) & (queries < self._end[keys])
            if window is not None:
                visible &= self._positions[queries] - self._positions[keys] < window
            yield span, keys, visible[None]


def tree_attend(tree: PrefixTree, device: torch.device) -> Attend:
    """Differentiable attention in which each node of the tree sees itself and its ancestors."""
    blocks = TreeBlocks(tree, np.arange(len(tree)), device)
    return lambda layer, query, key, value, scale, window: _TreeAttention.apply(
        query, key, value, blocks, scale, window
    )


class _TreeAttention(torch.autograd.Function):
    """Redoes each block in the backward pass. Keeping its keys and mask would take memory quadratic in length."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: TreeBlocks, scale: float | None, window: int | None
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.settings = blocks, scale, window
        output = query.new_empty(query.shape)
        for span, keys, visible in blocks.each(window):
            output[span] = attend_blocks(query[None, span], key[keys][None], value[keys][None], visible, scale)[0]
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        blocks, scale, window = ctx.settings
        d_query = torch.empty_like(query)
        d_key, d_value = torch.zeros((2, *key.shape), dtype=torch.float32, device=key.device)
        for span, keys, visible in blocks.each(window):
            q, k, v = (each[None].detach().requires_grad_() for each in (query[span], key[keys], value[keys]))
            with torch.enable_grad():
                output = attend_blocks(q, k, v, visible, scale)
            dq, dk, dv = torch.autograd.grad(output, (q, k, v), grads[0][None, span])
            d_query[span] = dq[0]
            d_key.index_add_(0, keys, dk[0].float())
            d_value.index_add_(0, keys, dv[0].float())
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None, None
