"""Block-sparse attention over a prefix tree, for training and for prefill."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.attention import Attend
from ding_llm.model.autograd import refuse_create_graph
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.upload import upload

from . import tree_kernels
from .tiles import NO_WINDOW, pipeline_stages, tile_sizes


def tree_attend_in_triton(tree: PrefixTree, start: int, device: torch.device) -> Attend:
    """Does what `tree_attend` does, and skips the blocks that a query cannot see."""
    plan = TreePlan(tree, np.arange(start, len(tree)), device)
    return lambda layer, query, key, value, scale, window: _TreeAttention.apply(query, key, value, plan, scale, window)


def attend_to_cache(
    plan: "TreePlan", query: Tensor, cache: Tensor, slots: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """Attends without gradient to a cache [slots, 2, kv heads, D], in which `slots` has each node's place."""
    return _forward(plan, query.contiguous(), cache[:, 0], cache[:, 1], slots, scale, window)[0]


def visible_blocks(tree: PrefixTree, nodes: np.ndarray, block: int, window: int | None) -> np.ndarray:
    """[blocks of `nodes`, blocks of keys]: False where no query of the one can see a key of the other."""
    num_keys = nodes[-1] + 1
    query_starts, key_starts = np.arange(0, len(nodes), block), np.arange(0, num_keys, block)
    first, last = nodes[query_starts], np.maximum.reduceat(nodes, query_starts)
    key_ends = np.maximum.reduceat(tree.end[:num_keys], key_starts)
    visible: np.ndarray = (key_starts <= last[:, None]) & (first[:, None] < key_ends)
    if window is not None:
        shallowest = np.minimum.reduceat(tree.positions[nodes], query_starts)
        deepest = np.maximum.reduceat(tree.positions[:num_keys], key_starts)
        visible &= shallowest[:, None] - deepest < window
    return visible


class TreePlan:
    """The lists of blocks for some ascending nodes of a tree, which are the queries. All layers share them."""

    def __init__(self, tree: PrefixTree, nodes: np.ndarray, device: torch.device) -> None:
        self._tree = tree
        self._nodes = nodes
        self._device = device
        self._tree_arrays = self._upload(nodes, tree.end, tree.positions)
        self._lists: dict[tuple[int, int | None, bool], list[Tensor]] = {}

    def launch(
        self, kernel: Any, tensors: list[Any], scale: float | None, window: int | None, by_key: bool, **constants: Any
    ) -> None:
        """Runs a program for each head and each block of queries, or of keys. `tensors` begins with query and key."""
        query, key = tensors[:2]
        num_queries, heads, head_size = query.shape
        constants |= tile_sizes(head_size, query.dtype) | {"HEADS": heads, "KV_HEADS": key.shape[1]}
        starts, blocks = self._block_lists(constants["BLOCK"], window, by_key)
        num_keys = int(self._nodes[-1]) + 1  # A cache's later slots may not be written yet.
        numbers = num_queries, num_keys, float(scale or head_size**-0.5), window or NO_WINDOW
        with torch.cuda.device_of(query):
            kernel[len(starts) - 1, heads](
                *tensors,
                *self._tree_arrays,
                starts,
                blocks,
                *numbers,
                **constants,
                num_stages=pipeline_stages(query.dtype),
            )

    def _block_lists(self, block: int, window: int | None, by_key: bool) -> list[Tensor]:
        if (block, window, by_key) not in self._lists:
            visible = visible_blocks(self._tree, self._nodes, block, window)
            if by_key:
                visible = visible.T
            starts = np.concatenate([[0], visible.sum(1).cumsum()])
            self._lists[block, window, by_key] = self._upload(starts, visible.nonzero()[1])
        return self._lists[block, window, by_key]

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        return [upload(array.astype(np.int32), self._device, torch.int32) for array in arrays]


def _forward(
    plan: TreePlan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor | None,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    tensors = [query, key, value, slots, out, lse]
    plan.launch(tree_kernels.forward, tensors, scale, window, by_key=False, CACHED=slots is not None)
    return out, lse


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, scale: float | None, window: int | None
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out, lse = _forward(plan, query, key, value, None, scale, window)
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.settings = plan, scale, window
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        query, key, value, out, lse = ctx.saved_tensors
        plan, scale, window = ctx.settings
        d_out = grads[0].contiguous()
        d_query, delta = torch.empty_like(query), torch.empty_like(lse)
        tensors = [query, key, value, out, d_out, lse, delta, d_query]
        plan.launch(tree_kernels.query_gradient, tensors, scale, window, by_key=False)

        d_key, d_value = (key.new_empty((len(key), *query.shape[1:])) for _ in range(2))
        tensors = [query, key, value, d_out, lse, delta, d_key, d_value]
        plan.launch(tree_kernels.key_gradient, tensors, scale, window, by_key=True)
        groups = key.shape[1], -1
        return d_query, d_key.unflatten(1, groups).sum(2), d_value.unflatten(1, groups).sum(2), None, None, None
