"""Attention for decoding, which reads the shared cache in place."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ding_llm.model.attention import UNLIMITED, Settings

from . import paged_kernels
from .tiles import pipeline_stages, score_arguments, tile_sizes

_MAX_SPLITS = 16


def addresses_of(table: Tensor, caches: Sequence[Tensor]) -> list[int]:
    """Where the kernel finds a table [rows, positions] of int32 slots, and each layer's cache [slots, 2, kv heads, D].

    It reads these numbers on the device, so a CUDA graph stays valid when the tensors are replaced.
    """
    return [table.data_ptr(), table.stride(0), *(cache.data_ptr() for cache in caches)]


def paged_attention(
    addresses: Tensor,
    lengths: Tensor,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    settings: Settings,
) -> Tensor:
    """Stores each row's new key and value after its `lengths` older ones, and attends to them all.

    A row of length -1 is padding: it touches neither the table nor the cache.
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    rows, heads, head_size = query.shape
    kv_heads = key.shape[1]
    splits = count_splits(rows * kv_heads, query.device)
    sizes = tile_sizes(head_size, query.dtype)
    out = torch.empty_like(query)
    lse = query.new_empty((rows, heads, splits), dtype=torch.float32)
    parts = out if splits == 1 else lse.new_empty((rows, heads, splits, head_size))
    with torch.cuda.device_of(query):
        paged_kernels.attend[rows, kv_heads, splits](
            *(query, key, value, settings.sinks, parts, lse, addresses, lengths, layer),
            *score_arguments(settings, head_size),
            *(settings.mask.window or UNLIMITED, settings.mask.chunk or UNLIMITED),
            HEADS=heads,
            KV_HEADS=kv_heads,
            GROUP=max(triton.next_power_of_2(heads // kv_heads), 16),
            SPLITS=splits,
            **sizes,
            num_stages=pipeline_stages(head_size, query.dtype),
        )
        if splits > 1:
            paged_kernels.join_splits[(rows * heads,)](parts, lse, out, head_size, sizes["WIDTH"], splits, num_warps=1)
    return out


def count_splits(programs: int, device: torch.device) -> int:
    """Among how many programs a row's keys are split, so that a few rows still keep every multiprocessor busy."""
    if device.type != "cuda":
        return 1
    wanted = 2 * torch.cuda.get_device_properties(device).multi_processor_count
    return int(min(triton.next_power_of_2(triton.cdiv(wanted, programs)), _MAX_SPLITS))
