"""Triton kernels for decoding: one new token in each row attends to the row's slots of a shared cache."""

import triton
import triton.language as tl

from .tiles import LOG2_E, LOWEST, add_block, base2_scores, dot, load_tile, store_tile


@triton.jit(do_not_specialize=["layer", "window", "chunk"])
def attend(
    Q, K, V, Sinks, Out, Lse, Addresses, Lengths, layer, scale, cap, window, chunk,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One program serves the query heads that share a key head, over every SPLITS-th block of a row's keys."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    table = tl.load(Addresses).to(tl.pointer_type(tl.int32)) + row * tl.load(Addresses + 1)
    cache = tl.multiple_of(tl.load(Addresses + 2 + layer).to(tl.pointer_type(Q.dtype.element_ty)), 16)
    length = tl.load(Lengths + row)
    members = tl.arange(0, GROUP)
    real = members < HEADS // KV_HEADS
    heads = row * HEADS + kv_head * (HEADS // KV_HEADS) + members
    q = load_tile(Q, heads * HEAD_SIZE, real, HEAD_SIZE, WIDTH)

    peak = tl.full([GROUP], LOWEST, tl.float32)
    total = tl.full([GROUP], 0.0, tl.float32)
    out = tl.full([GROUP, WIDTH], 0.0, tl.float32)
    if split == 0:  # The first split starts from the new token and any sink, and stores the token.
        dims = tl.arange(0, WIDTH)
        inside = dims < HEAD_SIZE
        new_k = tl.load(K + (row * KV_HEADS + kv_head) * HEAD_SIZE + dims, inside, 0.0)
        new_v = tl.load(V + (row * KV_HEADS + kv_head) * HEAD_SIZE + dims, inside, 0.0)
        peak = base2_scores(tl.sum(q.to(tl.float32) * new_k.to(tl.float32)[None, :], 1), scale, cap)
        total += 1.0
        out += new_v.to(tl.float32)[None, :]
        if Sinks is not None:
            sinks = tl.load(Sinks + heads % HEADS, real, 0.0).to(tl.float32) * LOG2_E
            new_peak = tl.maximum(peak, sinks)
            weight = tl.exp2(peak - new_peak)
            peak, total, out = new_peak, weight + tl.exp2(sinks - new_peak), out * weight[:, None]
        if length >= 0:
            own = cache + (tl.load(table + length).to(tl.int64) * 2 * KV_HEADS + kv_head) * HEAD_SIZE + dims
            tl.store(own, new_k, inside)
            tl.store(own + KV_HEADS * HEAD_SIZE, new_v, inside)

    oldest = tl.maximum(length + 1 - window, tl.maximum(length, 0) // chunk * chunk)
    for start in range(oldest + split * BLOCK, length, SPLITS * BLOCK):
        positions = start + tl.arange(0, BLOCK)
        known = positions < length
        offsets = (tl.load(table + positions, known, 0).to(tl.int64) * 2 * KV_HEADS + kv_head) * HEAD_SIZE
        k = load_tile(cache, offsets, known, HEAD_SIZE, WIDTH)
        v = load_tile(cache, offsets + KV_HEADS * HEAD_SIZE, known, HEAD_SIZE, WIDTH)
        scores = tl.where(known[None, :], base2_scores(dot(q, tl.trans(k)), scale, cap), -float("inf"))
        peak, total, out = add_block(peak, total, out, scores, v)

    total = tl.maximum(total, 1e-30)  # A split may have had no keys.
    parts = heads * SPLITS + split
    store_tile(Out, parts * HEAD_SIZE, real, out / total[:, None], HEAD_SIZE, WIDTH)
    tl.store(Lse + parts, peak + tl.log2(total), real)


@triton.jit
def join_splits(Parts, Lse, Out, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """Averages one head's outputs over its splits, each weighted by its softmax denominator."""
    head = tl.program_id(0)
    splits = tl.arange(0, SPLITS)
    lse = tl.load(Lse + head * SPLITS + splits)
    weights = tl.exp2(lse - tl.max(lse, 0))
    parts = load_tile(Parts, (head * SPLITS + splits) * HEAD_SIZE, splits < SPLITS, HEAD_SIZE, WIDTH)
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    dims = tl.arange(0, WIDTH)
    tl.store(Out + head * HEAD_SIZE + dims, out.to(Out.dtype.element_ty), dims < HEAD_SIZE)
