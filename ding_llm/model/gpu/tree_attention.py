"""Block-sparse attention over a prefix tree, for training and for prefill."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.attention import Attend, Mask, Settings
from ding_llm.model.autograd import refuse_create_graph
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.tree_attention import Sight
from ding_llm.model.upload import upload

from . import tree_kernels
from .tiles import pipeline_stages, score_arguments, tile_sizes


def tree_attend_in_triton(tree: PrefixTree, start: int, device: torch.device) -> Attend:
    """Does what `tree_attend` does, and skips the blocks that a query cannot see."""
    plan = TreePlan(tree, np.arange(start, len(tree)), device)
    return lambda layer, query, key, value, settings: _TreeAttention.apply(
        query, key, value, settings.sinks, plan, settings
    )


def attend_to_cache(plan: "TreePlan", query: Tensor, cache: Tensor, slots: Tensor, settings: Settings) -> Tensor:
    """Attends without gradient to a cache [slots, 2, kv heads, D], in which `slots` has each node's place."""
    return _forward(plan, query.contiguous(), cache[:, 0], cache[:, 1], slots, settings)[0]


def visible_blocks(tree: PrefixTree, sight: Sight, block: int) -> np.ndarray:
    """[blocks of queries, blocks of keys]: False where no query of the one can see a key of the other."""
    num_keys = sight.last[-1] + 1
    query_starts, key_starts = np.arange(0, len(sight.last), block), np.arange(0, num_keys, block)
    first, last = sight.last[query_starts], np.maximum.reduceat(sight.last, query_starts)
    oldest = np.minimum.reduceat(sight.oldest, query_starts)
    key_ends = np.maximum.reduceat(tree.end[:num_keys], key_starts)
    deepest = np.maximum.reduceat(tree.positions[:num_keys], key_starts)
    visible: np.ndarray = (key_starts <= last[:, None]) & (first[:, None] < key_ends) & (oldest[:, None] <= deepest)
    return visible


class TreePlan:
    """The lists of blocks for some ascending nodes of a tree, which are the queries. All layers share them."""

    def __init__(self, tree: PrefixTree, nodes: np.ndarray, device: torch.device) -> None:
        self._tree = tree
        self._nodes = nodes
        self._device = device
        self._tree_arrays = self._upload(tree.end, tree.positions)
        self._lists: dict[tuple[int, Mask, bool], list[Tensor]] = {}

    def launch(self, kernel: Any, tensors: list[Any], settings: Settings, by_key: bool, **constants: Any) -> None:
        """Runs a program for each head and each block of queries, or of keys. `tensors` begins with query and key."""
        query, key = tensors[:2]
        num_queries, heads, head_size = query.shape
        constants |= tile_sizes(head_size, query.dtype) | {"HEADS": heads, "KV_HEADS": key.shape[1]}
        last, oldest, starts, blocks = self._sight_and_lists(constants["BLOCK"], settings.mask, by_key)
        num_keys = int(self._nodes[-1]) + 1  # A cache's later slots may not be written yet.
        with torch.cuda.device_of(query):
            kernel[len(starts) - 1, heads](
                *tensors,
                *(last, oldest, *self._tree_arrays, starts, blocks),
                *(num_queries, num_keys, *score_arguments(settings, head_size)),
                **constants,
                num_stages=pipeline_stages(head_size, query.dtype),
            )

    def _sight_and_lists(self, block: int, mask: Mask, by_key: bool) -> list[Tensor]:
        if (block, mask, by_key) not in self._lists:
            sight = Sight.of(self._tree, self._nodes, mask)
            visible = visible_blocks(self._tree, sight, block)
            if by_key:
                visible = visible.T
            starts = np.concatenate([[0], visible.sum(1).cumsum()])
            self._lists[block, mask, by_key] = self._upload(*sight, starts, visible.nonzero()[1])
        return self._lists[block, mask, by_key]

    def _upload(self, *arrays: np.ndarray) -> list[Tensor]:
        return [upload(array.astype(np.int32), self._device, torch.int32) for array in arrays]


def _forward(
    plan: TreePlan, query: Tensor, key: Tensor, value: Tensor, slots: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    tensors = [query, key, value, slots, settings.sinks, out, lse]
    plan.launch(tree_kernels.forward, tensors, settings, by_key=False, CACHED=slots is not None)
    return out, lse


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: TreePlan, settings: Settings
    ) -> Tensor:
        """`sinks` are those of the settings, where autograd would not find them."""
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        out, lse = _forward(plan, query, key, value, None, settings)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.plan, ctx.settings = plan, settings._replace(sinks=None)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        query, key, value, sinks, out, lse = ctx.saved_tensors
        d_out = grads[0].contiguous()
        d_query, delta = torch.empty_like(query), torch.empty_like(lse)
        tensors = [query, key, value, out, d_out, lse, delta, d_query]
        ctx.plan.launch(tree_kernels.query_gradient, tensors, ctx.settings, by_key=False)

        d_key, d_value = (key.new_empty((len(key), *query.shape[1:])) for _ in range(2))
        tensors = [query, key, value, d_out, lse, delta, d_key, d_value]
        ctx.plan.launch(tree_kernels.key_gradient, tensors, ctx.settings, by_key=True)
        groups = key.shape[1], -1
        # A sink is a key whose value is zero. `lse` is in base 2.
        d_sinks = None if sinks is None else -((sinks - lse * math.log(2)).exp() * delta).sum(0)
        return d_query, d_key.unflatten(1, groups).sum(2), d_value.unflatten(1, groups).sum(2), d_sinks, None, None
