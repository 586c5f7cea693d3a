"""Attention for the tokens of new prompts."""

import torch
from torch import Tensor

from ding_llm.model.attention import Settings
from ding_llm.model.tree_attention import TreeBlocks, attend_folded, fold, unfold

from .kv_pool import KVPool


def attend_in_tree(
    pool: KVPool,
    blocks: TreeBlocks,
    node_slots: Tensor,
    query_slots: Tensor,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    settings: Settings,
) -> Tensor:
    """Stores a chunk's keys and values in the pool, and attends to its ancestors there."""
    pool.write(layer, query_slots, torch.stack([key, value], 1))
    outputs = []
    for span, keys, bias in blocks.with_biases(query, key, settings.mask):
        k, v = pool.read(layer, node_slots[keys][None]).unbind(2)
        output = attend_folded(fold(query[None, span], key.shape[1]), k, v, bias, settings)
        outputs.append(unfold(output, query.shape[1])[0])
    return torch.cat(outputs)
