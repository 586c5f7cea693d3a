"""The kernels against the textbook formula in float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import textbook
import torch
from gpu_path import ANY_DEVICE, DEVICE
from hypothesis import given
from hypothesis import strategies as st
from tiny import assert_close

from ding_llm.model.attention import Mask, Settings
from ding_llm.model.gpu import paged_attention, tiles, tree_attention
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.tree_attention import Sight

SINKS = [-1.0, 0.5, 2.0, 4.0]
DTYPES = [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 0.01, marks=pytest.mark.cuda)]
# What one block of threads may take, by compute capability.
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def on_any_device(test):
    for mark in ANY_DEVICE:
        test = mark(test)
    return test


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 16 tokens in the interpreter, so that short inputs cross their edges."""
    if DEVICE.type == "cpu":
        monkeypatch.setitem(tiles._TILE_NUMBERS, torch.float32, 1)


def branching_tree():
    """The stem and its first branch each have an image that lies across the edge of a block."""
    scale = 1 if DEVICE.type == "cpu" else 5
    stem, first, second, other = (np.arange(size * scale) + 1000 * n for n, size in enumerate((19, 17, 6, 9)))
    stem[12 * scale : 18 * scale], first[10 * scale : 15 * scale] = -1, -2
    return PrefixTree([np.concatenate([stem, first]), np.concatenate([stem, second]), other])


def with_sinks(settings):
    """The settings, with any list of sinks as a tensor."""
    if settings.sinks is None:
        return settings
    return settings._replace(sinks=torch.tensor(settings.sinks, device=DEVICE, requires_grad=True))


def random_states(count, head_size, dtype):
    torch.manual_seed(0)
    return [torch.randn(count, heads, head_size, device=DEVICE).to(dtype) for heads in (4, 2, 2)]


@on_any_device
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("head_size", "start", "settings"),
    [
        (8, 0, Settings()),
        (96, 18, Settings(0.2, Mask(window=5))),
        (256, 3, Settings(mask=Mask(window=20), cap=0.5)),
        (64, 3, Settings(mask=Mask(chunk=18), sinks=SINKS)),
        (512, 9, Settings(mask=Mask(window=4, whole_images=True), cap=50.0)),
    ],
)
def test_tree_attention_and_its_gradients(head_size, start, settings, dtype, tolerance, small_blocks):
    tree, settings = branching_tree(), with_sinks(settings)
    query, key, value = random_states(len(tree), head_size, dtype)
    inputs = [states.requires_grad_() for states in (query[start:], key, value)]
    actual = tree_attention.tree_attend_in_triton(tree, start, DEVICE)(0, *inputs, settings)
    expected = textbook.attention(tree, slice(start, None), *inputs, settings)
    inputs += [] if settings.sinks is None else [settings.sinks]
    assert_close(actual, expected, tolerance)
    direction = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, inputs, direction, retain_graph=DEVICE.type == "cuda")
    for own, reference in zip(gradients, torch.autograd.grad(expected, inputs, direction.double()), strict=True):
        assert_close(own.float(), reference.float(), tolerance)
    if DEVICE.type == "cuda":
        assert all(map(torch.equal, gradients, torch.autograd.grad(actual, inputs, direction)))


@on_any_device
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    "settings", [Settings(mask=Mask(window=7)), Settings(None, Mask(whole_images=True), 0.5, SINKS)]
)
def test_prefill_reads_the_cache_in_place_and_no_unwritten_slot(settings, dtype, tolerance, small_blocks):
    tree, settings = branching_tree(), with_sinks(settings)
    query, key, value = random_states(len(tree), 24, dtype)
    scale = 1 if DEVICE.type == "cpu" else 5
    nodes = np.r_[10 * scale : 21 * scale, 27 * scale : 38 * scale]
    slots = torch.randperm(2 * len(tree), device=DEVICE)[: len(tree)]
    cache = torch.full((2 * len(tree), 2, 2, 24), torch.nan, dtype=dtype, device=DEVICE)
    cache[slots[: 38 * scale]] = torch.stack([key, value], 1)[: 38 * scale]
    plan = tree_attention.TreePlan(tree, nodes, DEVICE)
    actual = tree_attention.attend_to_cache(plan, query[nodes], cache, slots.int(), settings)
    assert_close(actual, textbook.attention(tree, nodes, query[nodes], key, value, settings), tolerance)


@on_any_device
@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    ("head_size", "splits", "settings"),
    [
        (8, 1, Settings()),
        (96, 4, Settings(sinks=SINKS)),
        (256, 2, Settings(mask=Mask(window=20), cap=0.5)),
        (512, 1, Settings(mask=Mask(chunk=12), sinks=SINKS)),
    ],
)
def test_paged_attention(head_size, splits, settings, dtype, tolerance, small_blocks, monkeypatch):
    monkeypatch.setattr(paged_attention, "count_splits", lambda programs, device: splits)
    tree, settings = branching_tree(), with_sinks(settings)
    query, key, value = random_states(len(tree), head_size, dtype)
    paths = [*tree.paths[:2], tree.paths[2][:1]]
    last, slots = [path[-1] for path in paths], torch.randperm(len(tree), device=DEVICE)
    filled = torch.empty((len(tree), 2, 2, head_size), dtype=dtype, device=DEVICE)
    filled[slots] = torch.stack([key, value], 1)
    cache = filled.index_fill(0, slots[last], torch.nan)
    table = torch.nn.utils.rnn.pad_sequence([slots[path] for path in paths], batch_first=True).int()
    addresses = torch.tensor(paged_attention.addresses_of(table, [cache[:0], cache]), device=DEVICE)
    lengths = torch.tensor([*(len(path) - 1 for path in paths), -1], dtype=torch.int32, device=DEVICE)
    rows = [*last, 0]
    actual = paged_attention.paged_attention(addresses, lengths, 1, query[rows], key[rows], value[rows], settings)
    assert_close(actual[:3], textbook.attention(tree, last, query[last], key, value, settings), tolerance)
    assert actual[3].isfinite().all() and torch.equal(cache, filled)


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12).map(np.array), min_size=1, max_size=6),
    st.builds(Mask, st.sampled_from([None, 1, 4]), st.sampled_from([None, 5])),
    st.randoms(use_true_random=False),
)
def test_no_block_that_a_query_sees_is_skipped(sequences, mask, rng):
    tree = PrefixTree(sequences)
    nodes = np.array(sorted(rng.sample(range(len(tree)), rng.randint(1, len(tree)))))
    queries, keys = textbook.sees(tree, mask)[nodes].nonzero()
    assert tree_attention.visible_blocks(tree, Sight.of(tree, nodes, mask), 3)[queries // 3, keys // 3].all()


def test_blocks_of_other_branches_and_beyond_the_window_are_skipped():
    tree = PrefixTree([np.arange(640) + 1000 * n for n in range(4)])
    for mask, blocks in ((Mask(), 55), (Mask(window=64), 19), (Mask(chunk=128), 15)):
        sight = Sight.of(tree, np.arange(len(tree)), mask)
        assert tree_attention.visible_blocks(tree, sight, 64).sum() == 4 * blocks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "layers"),
    [
        (89, "bfloat16", "512 64+sinks 256+cap"),
        (90, "bfloat16", "128"),
        pytest.param(80, "bfloat16", "64 96 128 256", marks=pytest.mark.extended),
        pytest.param(89, "bfloat16", "64 96 128 256", marks=pytest.mark.extended),
        pytest.param(90, "bfloat16", "64 96 256 512", marks=pytest.mark.extended),
        pytest.param(120, "bfloat16", "64 96 128 256", marks=pytest.mark.extended),
        pytest.param(75, "float32", "128", marks=pytest.mark.extended),
        pytest.param(89, "float32", "256", marks=pytest.mark.extended),
    ],
)
def test_kernels_compile_within_shared_memory(capability, dtype, layers, tmp_path):
    """sm_75 has no bf16. In fp32, which is slow to compile, the largest head size that fits stands for all."""
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, script, str(capability), dtype, *layers.split()], env=environment)
    results = json.loads(output)
    assert len({(result["kernel"], result["layer"]) for result in results}) == 6 * len(layers.split())
    assert [result for result in results if result["shared"] > SHARED_MEMORY[capability] or result["atomics"]] == []
