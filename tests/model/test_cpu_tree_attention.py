"""Training's attention in C gives the outputs and gradients of the textbook formula."""

import numpy as np
import pytest
import textbook
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_close, gradient_of

from ding_llm.model.attention import Mask, Settings
from ding_llm.model.cpu import c_build
from ding_llm.model.cpu import tree_attention as cpu_attention
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy

pytestmark = pytest.mark.skipif(not c_build.vector_lanes(), reason="it is built only on Linux, with AVX2")

CPU = torch.device("cpu")
# Runs of one token, so that branches and roots fall anywhere in a tile.
runs = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 21, 63, 70])), min_size=1, max_size=3)
trees = st.lists(runs.map(lambda pairs: np.repeat(*zip(*pairs, strict=True))), min_size=1, max_size=4).map(PrefixTree)


@pytest.fixture
def calls(monkeypatch):
    """The queries of each call of the C code, forward or backward, apart from its own trial's."""
    seen, call = [], cpu_attention._call
    assert cpu_attention._serves(64)
    monkeypatch.setattr(cpu_attention, "_call", lambda *args, **kw: seen.append(len(args[3])) or call(*args, **kw))
    return seen


def numbers(queries, keys, heads=6, kv_heads=2, size=64):
    generator, shapes = torch.Generator().manual_seed(0), [(heads, queries, size), *[(kv_heads, keys, size)] * 2]
    return [torch.randn(shape, generator=generator).transpose(0, 1).requires_grad_() for shape in shapes]


def with_gradients(output, inputs):
    grad = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(1)).permute(2, 1, 0)
    return torch.cat([tensor.flatten() for tensor in (output, *torch.autograd.grad(output, inputs, grad))])


@pytest.mark.parametrize("lanes", [count for count in (8, 16) if count <= c_build.vector_lanes()])
@pytest.mark.parametrize("size", cpu_attention._HEAD_SIZES)
@settings(max_examples=25)
@given(tree=trees, data=st.data())
def test_any_tree_matches_the_formula(lanes, size, tree, data):
    heads = data.draw(st.sampled_from([(1, 1), (9, 3), (2, 2), (7, 1)]))
    start, window = data.draw(st.integers(0, len(tree) - 1)), data.draw(st.sampled_from([None, 1, 5, 64, 10**12]))
    # The largest scale leaves most keys without a chance.
    scale, threads = data.draw(st.sampled_from([None, 0.02, 2.0])), data.draw(st.sampled_from([1, 2, 5]))
    inputs, how = numbers(len(tree) - start, len(tree), *heads, size), Settings(scale, Mask(window))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_attention, "vector_lanes", lambda: lanes)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        actual = with_gradients(cpu_attention.tree_attend_in_c(tree, start, CPU)(0, *inputs, how), inputs)
    assert_close(actual, with_gradients(textbook.attention(tree, slice(start, None), *inputs, how).float(), inputs))


def test_threads_repeat_their_result_exactly():
    tree, inputs = PrefixTree([np.arange(500)]), numbers(500, 500, 9, 3)
    attend = cpu_attention.tree_attend_in_c(tree, 0, CPU)
    first, *others = (with_gradients(attend(0, *inputs, Settings()), inputs) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", range(3))
def test_what_is_not_finite_shows(where, bad):
    inputs = numbers(90, 90)
    inputs[where].data[3] = bad
    output = cpu_attention.tree_attend_in_c(PrefixTree([np.arange(90)]), 0, CPU)(0, *inputs, Settings())
    assert not output[3].isfinite().any() and not torch.autograd.grad(output.sum(), inputs[0])[0][3].isfinite().any()


# The layers that the C code serves: those that attend without a cap, sinks or chunks, at one of its head sizes.
C_LAYERS = {"gemma2": 0, "gpt_oss": 0, "deepseek_v3": 0, "glm4_moe_lite": 0, "gemma4_text": 2, "llama4_text": 1}
C_LAYERS |= dict.fromkeys(["lfm2", "lfm2_moe", "olmo_hybrid", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], 1)


@pytest.mark.parametrize("architecture", tiny.FAMILIES)
def test_learner_matches_the_plain_path(architecture, model_dir, calls):
    path = model_dir(architecture, head_dim=64, hidden_size=128, num_attention_heads=2)
    fast, plain = (LLMPolicy(tiny.config(path, f"model.fast_path={fast_path}")) for fast_path in (True, False))
    expected = gradient_of(plain, tiny.experiences())[0]
    assert not calls
    assert fast.models.policy.shares_prefixes
    calls.clear()
    assert_close(gradient_of(fast, tiny.experiences())[0], expected)
    assert len(calls) == 2 * C_LAYERS.get(architecture, 2)  # Forward and backward.


@pytest.mark.parametrize("setting", ["train.activation_checkpointing=true", "lora.rank=2", "algorithm.kl_coef=0.1"])
def test_held_prefixes_match_the_plain_path(setting, model_dir, calls):
    path, small = model_dir(head_dim=64), "train.tokens_per_microbatch=20"
    fast, plain = (
        LLMPolicy(tiny.config(path, setting, small, f"model.fast_path={fast_path}")) for fast_path in (True, False)
    )
    assert_close(gradient_of(fast, tiny.experiences())[0], gradient_of(plain, tiny.experiences())[0])
    assert len(set(calls)) > 3


@pytest.mark.parametrize("architecture, head_dim", [("llama", 48), ("gpt2", 64)])
def test_other_head_sizes_are_left_to_torch(architecture, head_dim, model_dir, calls):
    path = model_dir(architecture, head_dim=head_dim)  # GPT-2 ignores that key.
    fast, plain = (LLMPolicy(tiny.config(path, f"model.fast_path={fast_path}")) for fast_path in (True, False))
    assert_close(gradient_of(fast, tiny.experiences())[0], gradient_of(plain, tiny.experiences())[0])
    assert not calls


def test_bf16_is_left_to_torch(model_dir, calls):
    policy = LLMPolicy(tiny.config(model_dir(head_dim=64)))
    expected, before = gradient_of(policy, tiny.experiences())[0], len(calls)
    policy.models.policy.compute_dtype = torch.bfloat16
    assert_close(gradient_of(policy, tiny.experiences())[0], expected, 0.1)
    assert len(calls) == before


@pytest.mark.parametrize("fault", ["no build", "wrong gradient"])
def test_failure_is_reported_and_training_goes_on(fault, model_dir, tmp_path, monkeypatch, caplog):
    cfg = tiny.config(model_dir(head_dim=64))
    expected = gradient_of(LLMPolicy(cfg), tiny.experiences())[0]
    source = "#error refused" if fault == "no build" else cpu_attention._SOURCE.read_text().replace("- mean[q]", "")
    monkeypatch.setattr(cpu_attention, "_SOURCE", tmp_path / "tree_attention.c")
    monkeypatch.setattr(cpu_attention, "_serves", cpu_attention._serves.__wrapped__)
    cpu_attention._SOURCE.write_text(source)
    assert_close(gradient_of(LLMPolicy(cfg), tiny.experiences())[0], expected)
    assert {"no build": "refused", "wrong gradient": "failed its trial"}[fault] in caplog.text


def test_trial_needs_no_gradient_mode_and_draws_no_random_number():
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert cpu_attention._serves.__wrapped__(64)
    assert torch.equal(torch.get_rng_state(), before)
