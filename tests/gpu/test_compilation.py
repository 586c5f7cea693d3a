"""Compiled layers give the reference's gradients, and a run stops compiling."""

import numpy as np
import pytest
import tiny
import torch
from gpu_path import ANY_DEVICE, DEVICE, assert_same_replies, reference_policy, requests, triton_policy
from tiny import assert_close, gradient_of
from torch._dynamo.utils import counters

from ding_llm.data import Problem, collate
from ding_llm.model.gpu import compiled
from ding_llm.rollout import generate

pytestmark = [*ANY_DEVICE, pytest.mark.slow]
extended = pytest.mark.extended


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


@pytest.fixture
def traced_only(monkeypatch):
    """On a CPU, leaves out the generation of C++, which takes most of the time."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(compiled, "BACKEND", "aot_eager")


def compilations():
    return counters["frames"]["total"], counters["stats"]["unique_graphs"]


def test_nothing_is_compiled_after_the_third_of_20_steps(model_dir):
    path = model_dir("qwen3", num_attention_heads=2, num_key_value_heads=1)
    settings = "model.compile=true", "algorithm.kl_coef=0.1", "train.activation_checkpointing=true", "train.lr=1e-3"
    policy, rng, counts = triton_policy(path, *settings, "train.tokens_per_microbatch=40"), np.random.default_rng(0), []
    for step in range(20):
        problems = [Problem("a" * rng.integers(1, 40), index=index) for index in range(rng.integers(1, 3))]
        replies = policy.rollout(problems, rng.integers(1, 4).item(), max_new_tokens=1 + step % 3)
        for reply in replies:
            reply.advantages = reply.action_mask * rng.normal()
        assert policy.forward(collate(replies))["logprob_gap"] < 1e-4
        counts.append(compilations())
    assert {"compilation", "compiled decoding"} < policy.gpu_parts.keys() and set(policy.gpu_parts.values()) == {"on"}
    assert counts[2] == counts[-1] and counts[-1][1] > 0


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        pytest.param("gemma3_text", "train.tokens_per_microbatch=24", marks=extended),
        pytest.param("gpt_oss", "", marks=extended),
        pytest.param(
            "qwen3_5_text", "train.tokens_per_microbatch=24 train.activation_checkpointing=true", marks=extended
        ),
        pytest.param("gpt2", "train.activation_checkpointing=true", marks=extended),
        pytest.param("qwen3_moe", "", marks=extended),
        ("llama", "lora.rank=2 model.frozen_dtype=nf4 train.activation_checkpointing=true"),
        pytest.param("qwen2", "lora.rank=2 model.frozen_dtype=bfloat16 algorithm.kl_coef=0.1", marks=extended),
    ],
)
def test_compiled_gradients_match_the_reference(architecture, settings, model_dir, traced_only):
    path, batch = model_dir(architecture), tiny.experiences()
    policy = triton_policy(path, "model.compile=true", "model.kernels=auto", *settings.split())
    assert_close(gradient_of(policy, batch)[0], gradient_of(reference_policy(path, *settings.split()), batch)[0])
    assert policy.gpu_parts["compilation"] == "on"


def test_a_hybrid_decodes_compiled(model_dir, traced_only):
    path = model_dir("lfm2", num_attention_heads=2, num_key_value_heads=1)
    policy = triton_policy(path, "model.compile=true")
    assert_same_replies(generate(policy.engine, requests(2)), generate(reference_policy(path).engine, requests(2)))
    assert policy.gpu_parts["compiled decoding"] == "on"


def test_layers_share_their_compiled_code_and_run_later_hooks(model_dir, traced_only):
    counts = []
    for layers in (2, 5):
        torch._dynamo.reset()
        counters.clear()
        policy = triton_policy(model_dir(num_hidden_layers=layers), "model.compile=true", "model.kernels=auto")
        before = gradient_of(policy, tiny.experiences())[0]
        counts.append(compilations())
    assert counts[0] == counts[1]
    policy.model.model.layers[3].mlp.register_forward_hook(lambda layer, inputs, output: 0 * output)
    assert not torch.allclose(gradient_of(policy, tiny.experiences())[0], before, atol=1e-3)
