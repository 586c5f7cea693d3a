"""Sampling through the C layers gives the logits of transformers' own forward."""

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close
from transformers import AutoModelForCausalLM

from ding_llm.data import Problem
from ding_llm.model import fused_layers
from ding_llm.model.cpu import c_build
from ding_llm.model.cpu import layers as cpu_layers
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate
from ding_llm.rollout.eager.kv_pool import KVPool
from ding_llm.rollout.sampler import sample

pytestmark = pytest.mark.skipif(not c_build.vector_lanes(), reason="they are built only on Linux, with AVX2")

# Neither width is a multiple of a panel's 6 or 8 rows.
SIZES = {"hidden_size": 44, "intermediate_size": 50, "head_dim": 32}


@pytest.fixture(autouse=True)
def also_when_tiny(monkeypatch):
    monkeypatch.setattr(cpu_layers, "_MIN_WIDTH", 0)


@pytest.fixture
def calls(monkeypatch):
    """The rows of each call of the C layers. The first entry stands for the trial's two."""
    rows, logits, trial = [], cpu_layers.CpuLayers.logits, cpu_layers.CpuLayers._passes_trial
    monkeypatch.setattr(cpu_layers.CpuLayers, "logits", lambda *args: rows.append(len(args[1])) or logits(*args))
    monkeypatch.setattr(cpu_layers.CpuLayers, "_passes_trial", lambda self: (trial(self), rows.pop())[0])
    return rows


@torch.no_grad()
def assert_sampled_from(model, prompt, reply, start=0):
    logits = model(torch.tensor([prompt + reply.tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), reply.tokens]
    torch.testing.assert_close(torch.tensor(reply.logprobs)[start:], expected[start:], rtol=0, atol=2e-5)


def gap(policy):
    history = tiny.run_loop(policy.cfg, policy, lambda completions, **_: list(range(len(completions))), steps=2)
    return max(step["logprob_gap"] for step in history)


@pytest.mark.parametrize("lanes", [count for count in (8, 16) if count <= c_build.vector_lanes()])
@pytest.mark.parametrize("architecture", sorted(fused_layers._TYPES))
def test_rows_that_come_and_go_match_transformers(architecture, lanes, model_dir, calls, monkeypatch):
    monkeypatch.setattr(cpu_layers, "vector_lanes", lambda: lanes)
    path = model_dir(architecture, **SIZES, **dict.fromkeys(["attention_bias", "mlp_bias"], architecture == "llama"))
    policy, rng = LLMPolicy(tiny.config(path, "rollout.max_concurrent_samples=35")), np.random.default_rng(0)
    with torch.no_grad():  # Norms begin as ones, and biases as zeros.
        for weight in policy.model.parameters():
            weight += (
                0.2
                * torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(weight)))
                * (weight.ndim == 1)
            )
    plain = AutoModelForCausalLM.from_pretrained(path)
    plain.load_state_dict(policy.model.state_dict())
    stem = rng.integers(7, 30, 150).tolist()
    prompts = [
        [*stem[: rng.choice([0, 60, 150])], *rng.integers(7, 30, rng.integers(1, 4)).tolist()] for _ in range(45)
    ]
    requests = [Request(prompt, int(rng.integers(2, 14)), seed=index) for index, prompt in enumerate(prompts)]
    for prompt, reply in zip(prompts, generate(policy.engine, requests), strict=True):
        assert_sampled_from(plain, prompt, reply)
    assert {1, 2, 3} <= {-(-rows // 16) for rows in calls[1:]} and max(calls) > 2 * cpu_layers._ROWS


@pytest.mark.parametrize("length", [4, 5, 6])
def test_rows_attend_together_only_within_the_window(length, model_dir, calls):
    policy = LLMPolicy(tiny.config(model_dir("mistral", **SIZES)))
    assert policy.model.config.sliding_window == 5
    prompts = [[*range(7, 6 + length), 20 + index] for index in range(6)]
    for prompt, reply in zip(prompts, generate(policy.engine, [Request(ids, 3) for ids in prompts]), strict=True):
        assert_sampled_from(policy.model, prompt, reply)
    assert calls[1:] == [length - 1 + 6, 6, 6]


def test_only_several_rows_attend_together():
    paths = [np.array([4, 9, 2, *own]) for own in ([7, 5], [7, 5, 1], [8, 5], [7, 6])]
    assert (cpu_layers._common_slots(paths), cpu_layers._common_slots(paths[:2])) == (3, 0)


def test_prompts_that_are_cached_whole_join_running_rows(model_dir, calls):
    policy, prompt = LLMPolicy(tiny.config(model_dir(**SIZES))), list(range(7, 27))
    prompts = [prompt, prompt, prompt[:9], [*prompt[:9], 8]]
    policy.engine.submit(Request(prompt, 30))
    policy.engine.step()
    for seed, ids in enumerate(prompts[1:], 1):
        policy.engine.submit(Request(ids, 14, seed=seed))
    for own, reply in zip(prompts, policy.engine.step(), strict=True):
        assert_sampled_from(policy.model, own, reply)
    assert calls[1 + 16] == 4


def test_a_shared_slot_is_not_found_under_a_parent_that_was_reused():
    pool = KVPool()
    pool.reserve(3, [])
    first, own, shared = (pool.take() for _ in range(3))
    pool.adopt([7], np.array([first]))
    assert pool.adopt([7, 8], np.array([own, shared])).tolist() == [first, shared]
    pool.reserve(2, [np.array([own, shared])])  # An equal reply still runs.
    slots, new = pool.place(PrefixTree([np.array([9, 8])]))
    assert slots[0] == first and new.all()


def test_replies_go_through_as_one_until_they_differ(model_dir, calls):
    policy, prompt = LLMPolicy(tiny.config(model_dir(**SIZES))), [1, 8, 9]
    replies = generate(policy.engine, [Request(prompt, 7, seed=seed % 40) for seed in range(60)])
    assert calls[2:] == [len({tuple(reply.tokens[:size]) for reply in replies}) for size in range(1, 7)]
    assert calls[1] == len(prompt) and calls[2] < calls[-1] == 40
    for reply in replies:
        assert_sampled_from(policy.model, prompt, reply)


def test_later_turns_read_what_they_cached(model_dir, calls):
    policy, prompts = LLMPolicy(tiny.config(model_dir(**SIZES))), [[1, 8, 9]] * 6
    for turn in range(3):
        requests = [Request(ids, 3 + index, seed=index % 2 + turn, session=index) for index, ids in enumerate(prompts)]
        replies = generate(policy.engine, requests)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_sampled_from(policy.model, prompt, reply)
        prompts = [[*prompt, *reply.tokens, 10] for prompt, reply in zip(prompts, replies, strict=True)]
    assert len(calls) == 1 + 3 * 8 and max(calls[2:]) <= 2 * len(prompts)


def test_reply_goes_on_with_new_weights(model_dir, calls):
    policy, other = (LLMPolicy(tiny.config(model_dir(**SIZES, seed=seed))) for seed in (0, 1))
    policy.engine.submit(Request([1, 8, 9], 24))
    policy.engine.step()
    policy.engine.update_weights(1, other.model.state_dict())
    (reply,) = policy.engine.step()
    assert_sampled_from(other.model, [1, 8, 9], reply, start=16)
    assert reply.versions == [0] * 16 + [1] * 8 and len(calls) == 1 + 24


def test_they_follow_updates(model_dir, calls):
    policy = LLMPolicy(tiny.config(model_dir(**SIZES), "train.lr=0.03"))
    assert gap(policy) < 1e-5 and calls[1:] and policy.engine._sampler is not sample


def test_threads_do_not_change_the_result(model_dir, calls):
    engine, before, results = LLMPolicy(tiny.config(model_dir(**SIZES))).engine, torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            replies = generate(engine, [Request([1, 8, 9], 9, seed=seed) for seed in range(40)])
            results.append(torch.tensor([reply.logprobs for reply in replies]))
    finally:
        torch.set_num_threads(before)
    assert_close(*results, 1e-6)
    assert len(calls) == 1 + 2 * 9


@pytest.mark.parametrize("broken", ["model.layers.1.self_attn.k_proj", "model.layers.0.mlp.gate_proj", "lm_head"])
def test_nan_reaches_the_engines_check(broken, model_dir, calls):
    policy = LLMPolicy(tiny.config(model_dir(**SIZES)))
    for index in range(5):
        policy.engine.submit(Request([1, 8, 9 + index], 40))
    policy.engine.step()
    layers = policy.engine._decoder._layers.layers()
    weight = layers[1].qkv[0][4 * 32 :] if "k_proj" in broken else policy.model.get_submodule(broken).weight.data
    weight[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        policy.engine.step()
    assert len(calls) == 1 + 17


@pytest.mark.parametrize("change", ["lora", "hook", "head hook", "head size", "fast_path"])
def test_what_they_cannot_serve_is_left_to_torch(change, model_dir, calls):
    path = model_dir(head_dim=12) if change == "head size" else model_dir(**SIZES)
    settings = {"lora": ["lora.rank=2"], "fast_path": ["model.fast_path=false"]}.get(change, [])
    policy, hooked = LLMPolicy(tiny.config(path, "train.lr=0.03", *settings)), []
    if "hook" in change:
        policy.rollout([Problem("a")])
        calls.clear()
        module = policy.model.lm_head if change == "head hook" else policy.model.model.layers[0].mlp
        module.register_forward_hook(lambda *_: hooked.append(1))
    assert gap(policy) < 1e-5 and not calls
    assert len(hooked) > 2 or "hook" not in change


@pytest.mark.parametrize("fault", ["no gcc", "no build", "wrong result"])
def test_failure_is_reported_and_sampling_goes_on(fault, model_dir, calls, tmp_path, monkeypatch, caplog):
    source = cpu_layers._SOURCE.read_text()
    changed = {"no build": "#error refused", "wrong result": source.replace("low * cos[i] -", "low * cos[i] +")}
    monkeypatch.setattr(cpu_layers, "_SOURCE", tmp_path / "cpu_layers.c")
    cpu_layers._SOURCE.write_text(changed.get(fault, source))
    if fault == "no gcc":
        monkeypatch.setenv("PATH", str(tmp_path))
    assert gap(LLMPolicy(tiny.config(model_dir(**SIZES)))) < 1e-5
    assert len(calls) == (fault == "wrong result")
    cause = {"no gcc": "No such file or directory: 'gcc'", "no build": "refused", "wrong result": "failed its trial"}
    assert cause[fault] in caplog.text and "slower" in caplog.text
