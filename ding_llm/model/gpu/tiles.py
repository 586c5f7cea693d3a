"""What the Triton kernels share: the sizes of their tiles, and the online softmax."""

import torch
import triton
import triton.language as tl

from ding_llm.model.attention import Settings

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)
# The backward kernels hold about six tiles, and sm_89 and sm_120 have 99 KB of shared memory. GPUs without bf16
# have 64 KB.
_TILE_NUMBERS = {torch.bfloat16: 64 * 128, torch.float32: 32 * 64}


def tile_sizes(head_size: int, dtype: torch.dtype) -> dict[str, int]:
    """The kernels' constants. A tile has BLOCK tokens of WIDTH numbers, of which the first HEAD_SIZE are real."""
    width = max(triton.next_power_of_2(head_size), 16)
    block = min(max(_TILE_NUMBERS[dtype] // width, 16), 64)
    return {"HEAD_SIZE": head_size, "WIDTH": width, "BLOCK": block}


def pipeline_stages(head_size: int, dtype: torch.dtype) -> int:
    """How many blocks of keys a program loads at a time. Each takes shared memory."""
    return 1 if dtype == torch.float32 or head_size > 256 else 2


def score_arguments(settings: Settings, head_size: int) -> tuple[float, float | None]:
    """The `scale` and `cap` of `base2_scores`."""
    return float(settings.scale or head_size**-0.5), float(settings.cap) if settings.cap else None


@triton.jit
def dot(a, b):
    return tl.dot(a, b, input_precision="ieee")  # fp32 operands would otherwise be rounded to tf32.


@triton.jit
def load_tile(base, offsets, live, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Loads one head's vector from each offset, and zeros where a row is not `live`."""
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(base + offsets[:, None] + dims, live[:, None] & (dims < HEAD_SIZE), 0.0)


@triton.jit
def store_tile(base, offsets, live, tile, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr):
    dims = tl.arange(0, WIDTH)[None, :]
    tl.store(base + offsets[:, None] + dims, tile.to(base.dtype.element_ty), live[:, None] & (dims < HEAD_SIZE))


@triton.jit
def base2_scores(products, scale, cap):
    """The scores of the products of queries and keys, for a softmax in base 2. `cap` may be None."""
    if cap is None:
        scores = products * (scale * LOG2_E)
    else:
        decay = tl.exp2(tl.abs(products) * (-2 * LOG2_E * scale / cap))  # Triton has no tanh of its own.
        size = (1 - decay) / (1 + decay) * (cap * LOG2_E)
        scores = tl.where(products < 0, -size, size)
    return scores


@triton.jit
def through_cap(d_scores, scores, cap):
    """Takes the gradient of capped scores back through the tanh."""
    if cap is not None:
        tanh = scores / (cap * LOG2_E)
        d_scores *= 1 - tanh * tanh
    return d_scores


@triton.jit
def add_block(peak, total, out, scores, values):
    """Takes a block of base-2 scores into each query's running maximum, sum of weights and weighted values."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    out = out * decay[:, None] + dot(weights.to(values.dtype), values)
    return new_peak, total, out
