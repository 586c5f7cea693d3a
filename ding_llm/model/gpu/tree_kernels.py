"""Triton kernels for attention over a prefix tree. Each program visits only the blocks on its list.

Queries are [queries, HEADS, HEAD_SIZE], and `Last` and `Oldest` are their `Sight`. `End` and `Depth` describe the tree.
Program i's list is `Blocks[Starts[i] : Starts[i + 1]]`. Every result has one writer, so gradients repeat bit for bit.
"""

import triton
import triton.language as tl

from .tiles import LOG2_E, LOWEST, add_block, base2_scores, dot, load_tile, store_tile, through_cap

_VARYING = ["num_queries", "num_keys"]


@triton.jit
def _visible(last, oldest, keys, known, End, Depth):
    """[queries, keys]: whether the key is the node `last` or an ancestor, and not too old. Node -1 sees nothing."""
    end, depth = tl.load(End + keys, known, 0), tl.load(Depth + keys, known, 0)
    return (keys[None, :] <= last[:, None]) & (last[:, None] < end[None, :]) & (oldest[:, None] <= depth[None, :])


@triton.jit
def _offsets(tokens, head, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr):
    return (tokens.to(tl.int64) * HEADS + head) * HEAD_SIZE


@triton.jit(do_not_specialize=_VARYING)
def forward(
    Q, K, V, Slots, Sinks, Out, Lse, Last, Oldest, End, Depth, Starts, Blocks, num_queries, num_keys, scale, cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    CACHED: tl.constexpr,
):  # fmt: skip
    """With CACHED, K and V are the halves of a cache [slots, 2, KV_HEADS, HEAD_SIZE], and `Slots` has each node's."""
    block, head = tl.program_id(0), tl.program_id(1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    live = rows < num_queries
    last, oldest = tl.load(Last + rows, live, -1), tl.load(Oldest + rows, live, 0)
    own = _offsets(rows, head, HEADS, HEAD_SIZE)
    q = load_tile(Q, own, live, HEAD_SIZE, WIDTH)

    peak = tl.full([BLOCK], LOWEST, tl.float32)
    total = tl.full([BLOCK], 0.0, tl.float32)
    if Sinks is not None:  # `Lse` then includes the sink, which is all that the backward kernels need of it.
        peak = total + tl.load(Sinks + head).to(tl.float32) * LOG2_E
        total += 1.0
    out = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    for entry in range(tl.load(Starts + block), tl.load(Starts + block + 1)):
        keys = tl.load(Blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        known = keys < num_keys
        places = 2 * tl.load(Slots + keys, known, 0) if CACHED else keys
        offsets = _offsets(places, head // (HEADS // KV_HEADS), KV_HEADS, HEAD_SIZE)
        k = load_tile(K, offsets, known, HEAD_SIZE, WIDTH)
        v = load_tile(V, offsets, known, HEAD_SIZE, WIDTH)
        visible = _visible(last, oldest, keys, known, End, Depth)
        scores = tl.where(visible, base2_scores(dot(q, tl.trans(k)), scale, cap), -float("inf"))
        peak, total, out = add_block(peak, total, out, scores, v)

    total = tl.where(live, total, 1.0)
    store_tile(Out, own, live, out / total[:, None], HEAD_SIZE, WIDTH)
    tl.store(Lse + rows * HEADS + head, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=_VARYING)
def query_gradient(
    Q, K, V, Out, DOut, Lse, Delta, DQ, Last, Oldest, End, Depth, Starts, Blocks, num_queries, num_keys, scale, cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Also writes `Delta`, each output's dot product with its gradient, which `key_gradient` reads."""
    block, head = tl.program_id(0), tl.program_id(1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    live = rows < num_queries
    last, oldest = tl.load(Last + rows, live, -1), tl.load(Oldest + rows, live, 0)
    own = _offsets(rows, head, HEADS, HEAD_SIZE)
    q = load_tile(Q, own, live, HEAD_SIZE, WIDTH)
    d_out = load_tile(DOut, own, live, HEAD_SIZE, WIDTH)
    lse = tl.load(Lse + rows * HEADS + head, live, 0.0)
    delta = tl.sum(d_out.to(tl.float32) * load_tile(Out, own, live, HEAD_SIZE, WIDTH).to(tl.float32), 1)
    tl.store(Delta + rows * HEADS + head, delta, live)

    dq = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    for entry in range(tl.load(Starts + block), tl.load(Starts + block + 1)):
        keys = tl.load(Blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        known = keys < num_keys
        offsets = _offsets(keys, head // (HEADS // KV_HEADS), KV_HEADS, HEAD_SIZE)
        k = load_tile(K, offsets, known, HEAD_SIZE, WIDTH)
        v = load_tile(V, offsets, known, HEAD_SIZE, WIDTH)
        visible = _visible(last, oldest, keys, known, End, Depth)
        scores = base2_scores(dot(q, tl.trans(k)), scale, cap)
        probs = tl.exp2(tl.where(visible, scores - lse[:, None], -float("inf")))
        d_scores = through_cap(probs * (dot(d_out, tl.trans(v)) - delta[:, None]), scores, cap)
        dq += dot(d_scores.to(k.dtype), k)
    store_tile(DQ, own, live, dq * scale, HEAD_SIZE, WIDTH)


@triton.jit(do_not_specialize=_VARYING)
def key_gradient(
    Q, K, V, DOut, Lse, Delta, DK, DV, Last, Oldest, End, Depth, Starts, Blocks, num_queries, num_keys, scale, cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes DK and DV for each query head. The caller sums those that share a key head."""
    block, head = tl.program_id(0), tl.program_id(1)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    known = keys < num_keys
    shared = _offsets(keys, head // (HEADS // KV_HEADS), KV_HEADS, HEAD_SIZE)
    k = load_tile(K, shared, known, HEAD_SIZE, WIDTH)
    v = load_tile(V, shared, known, HEAD_SIZE, WIDTH)

    dk = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    dv = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    for entry in range(tl.load(Starts + block), tl.load(Starts + block + 1)):
        rows = tl.load(Blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        live = rows < num_queries
        last, oldest = tl.load(Last + rows, live, -1), tl.load(Oldest + rows, live, 0)
        offsets = _offsets(rows, head, HEADS, HEAD_SIZE)
        q = load_tile(Q, offsets, live, HEAD_SIZE, WIDTH)
        d_out = load_tile(DOut, offsets, live, HEAD_SIZE, WIDTH)
        lse = tl.load(Lse + rows * HEADS + head, live, 0.0)
        delta = tl.load(Delta + rows * HEADS + head, live, 0.0)
        visible = tl.trans(_visible(last, oldest, keys, known, End, Depth))
        scores = base2_scores(dot(k, tl.trans(q)), scale, cap)
        probs = tl.exp2(tl.where(visible, scores - lse[None, :], -float("inf")))
        dv += dot(probs.to(v.dtype), d_out)
        d_scores = through_cap(probs * (dot(v, tl.trans(d_out)) - delta[None, :]), scores, cap)
        dk += dot(d_scores.to(k.dtype), q)
    own = _offsets(keys, head, HEADS, HEAD_SIZE)
    store_tile(DK, own, known, dk * scale, HEAD_SIZE, WIDTH)
    store_tile(DV, own, known, dv, HEAD_SIZE, WIDTH)
