"""The accounting of memory against measured peaks, and the sizes that follow from it."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from gpu_path import ANY_DEVICE, DEVICE
from transformers import LlamaConfig, Qwen2Config

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.model import probe
from ding_llm.model.gpu import row_head
from ding_llm.model.memory import FP32, USABLE_SHARE, sampling_bytes
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner import sizes
from ding_llm.policies.learner.sizes import Sizes, fit_sizes, footprints, resident_bytes, sizes_in
from ding_llm.recipes import train
from ding_llm.rollout import engines
from ding_llm.storage import load_state, save_state

LLAMA_8B = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
QWEN_1_5B = Qwen2Config(
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
# The 8B model at a sixteenth of its width.
SCALED = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 8, "vocab_size": 8016, "head_dim": 64}
CUDA_CONTEXT = 0.7e9


def peak_bytes(work):
    if DEVICE.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


@pytest.mark.parametrize(
    ("settings", "compiled"),
    [
        pytest.param("lora.rank=4 model.frozen_dtype=bfloat16", True, marks=[pytest.mark.slow, *ANY_DEVICE]),
        pytest.param("lora.rank=4 model.frozen_dtype=nf4", False, marks=[pytest.mark.slow, *ANY_DEVICE]),
        pytest.param("", False, marks=[pytest.mark.slow, *ANY_DEVICE]),
    ],
)
def test_the_accounting_bounds_the_measured_peak_of_a_pass(settings, compiled, model_dir, monkeypatch):
    monkeypatch.setattr(probe, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    path, mask = model_dir(**SCALED, num_key_value_heads=1, max_position_embeddings=2048), np.arange(1025) > 0
    batch = collate([Experience(np.arange(1025) + 5, mask, group=0, reward=0.0, advantages=1.0 * mask)])
    # A CPU has no product from bf16 to fp32, so it widens the head's matrix.
    widened = FP32 * SCALED["vocab_size"] * SCALED["hidden_size"] * (DEVICE.type == "cpu")
    for checkpointing in (False, True):
        overrides = f"model.compile={compiled}", f"train.activation_checkpointing={checkpointing}", *settings.split()
        policy = LLMPolicy(tiny.config(path, f"model.device={DEVICE.type}", *overrides))
        policy.models.policy.head = row_head.RowHead(policy.models.policy.head.linear, compiled=compiled)
        policy.forward(batch)
        assert policy.models.policy.mode.compiled == compiled
        held = policy.models.sizes.frozen_dtype
        model = footprints(policy.cfg, policy.models.source, (), held, torch.bfloat16, compiled)["policy"]
        for chunk in (1 << 28, 1 << 19):  # First the head sets the peak, then the layers.
            monkeypatch.setattr(row_head, "LOGITS_PER_CHUNK", dict.fromkeys(["compiled", "eager"], chunk))
            monkeypatch.setattr("ding_llm.model.memory.LOGITS_PER_CHUNK", row_head.LOGITS_PER_CHUNK)
            measured = peak_bytes(lambda policy=policy: policy.forward(batch))
            assert measured - widened <= model.training_pass(1024, checkpointing) <= 1.5 * measured


def planned(config, gigabytes, *overrides, helpers=()):
    cfg, source = load_config({}, overrides), SimpleNamespace(config=config, adapter_rank=None)
    dtype = sizes_in(cfg).get("frozen_dtype", "bfloat16")
    models = footprints(cfg, source, helpers, dtype, torch.bfloat16, compiled=True)
    return fit_sizes(cfg, models, gigabytes * 1e9 - CUDA_CONTEXT, sizes_in(cfg)), models


@pytest.mark.parametrize(("dtype", "gigabytes"), [("bfloat16", 24), ("nf4", 16)])
def test_8b_with_lora_and_2048_tokens_fits(dtype, gigabytes):
    settings = "lora.rank=16", f"model.frozen_dtype={dtype}", "train.tokens_per_microbatch=2048"
    chosen, models = planned(LLAMA_8B, gigabytes, *settings, helpers=["reference"])
    model, room = (
        models["policy"],
        USABLE_SHARE * (gigabytes * 1e9 - CUDA_CONTEXT) - sum(resident_bytes(models).values()),
    )
    assert model.parameters.total == 8_030_261_248 and chosen.activation_checkpointing
    assert model.training_pass(2048, True) <= room < model.training_pass(2048, False)
    assert sampling_bytes(model.shapes, torch.bfloat16, chosen.max_concurrent_samples) < room


def test_sizes_follow_the_memory_and_leave_room_for_other_models():
    large, small = (planned(QWEN_1_5B, gigabytes)[0] for gigabytes in (85, 40))
    assert large == Sizes(8192, 1024, False, "float32")
    assert small.activation_checkpointing and small.max_concurrent_samples < 1024
    assert planned(QWEN_1_5B, 85, helpers=["critic"])[0].tokens_per_microbatch < 8192
    assert planned(QWEN_1_5B, 85, "rollout.max_new_tokens=30000")[0].activation_checkpointing
    given = "train.tokens_per_microbatch=77", "rollout.max_concurrent_samples=5", "train.activation_checkpointing=false"
    assert planned(QWEN_1_5B, 8, *given)[0] == Sizes(77, 5, False, "float32")


@pytest.fixture
def free_memory(monkeypatch):
    """`free_memory(bytes)` makes the CPU choose its sizes as a GPU with bf16 and so much room does."""
    monkeypatch.setattr(sizes, "follows_memory", lambda cfg, device: True)
    monkeypatch.setattr(sizes, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    return lambda size: monkeypatch.setattr(sizes, "free_bytes", lambda device: size)


def in_effect(policy):
    model = policy.models.policy
    held = "bfloat16" if model.module.lm_head.weight.dtype == torch.bfloat16 else "float32"
    return Sizes(model.microbatch_tokens, policy.engine._max_running, model.mode.checkpointed, held)


def test_a_resumed_run_keeps_its_sizes(make_cfg, free_memory, monkeypatch):
    def trained(*overrides):
        train(make_cfg(*settings, *overrides))
        return closed.pop()

    closed = []
    monkeypatch.setattr(LLMPolicy, "close", lambda policy: closed.append(in_effect(policy)))
    settings = "lora.rank=2", f"data.path={tiny.write_jsonl('rows.jsonl', tiny.rows())}", "checkpoint.every=1"
    free_memory(5e6)
    first = trained("train.steps=1")
    assert first == Sizes(2048, 8, True, "bfloat16")
    free_memory(1e12)
    assert in_effect(LLMPolicy(make_cfg(*settings))) == Sizes(16384, 128, False, "bfloat16")
    assert trained("train.steps=2", "resume=true") == first
    resumed = trained("train.steps=3", "resume=true", "train.activation_checkpointing=false")
    assert resumed == Sizes(2048, 8, False, "bfloat16")


def test_a_state_without_sizes_keeps_the_fixed_ones_and_another_devices_are_dropped(make_cfg, free_memory):
    free_memory(5e6)
    save_state(LLMPolicy(make_cfg("lora.rank=2")).state_dict(), "state")
    state, released, moved = load_state("state"), LLMPolicy(make_cfg("lora.rank=2")), LLMPolicy(make_cfg("lora.rank=2"))
    released.load_state_dict({key: value for key, value in state.items() if key != "sizes"})
    assert in_effect(released) == Sizes(576, 128, False, "float32")
    free_memory(1e12)
    moved.load_state_dict(state | {"sizes": state["sizes"] | {"device": "cuda"}})
    assert in_effect(moved) == Sizes(16384, 128, False, "bfloat16")


def test_a_base_that_is_loaded_in_another_dtype_than_the_checkpoints_is_refused(make_cfg, free_memory):
    free_memory(1e12)
    policy = LLMPolicy(make_cfg("lora.rank=2"))
    with pytest.raises(InputError, match=r"model\.frozen_dtype=float32"):
        policy.load_state_dict(policy.state_dict() | {"sizes": None})


def test_a_gpu_without_bf16_computes_and_holds_in_fp32(make_cfg, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(sizes, "free_bytes", lambda device: 1e10)
    cfg, chosen = make_cfg("lora.rank=2"), []
    for has_bf16 in (True, False):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation, has=has_bf16: has)
        held = sizes.choose_sizes(cfg, LLMPolicy(cfg).models.source, torch.device("cuda"), (), {}).frozen_dtype
        chosen.append((probe.pick_compute_dtype(cfg.model, torch.device("cuda")), held))
    assert chosen == [(torch.bfloat16, "bfloat16"), (torch.float32, "float32")]


@pytest.mark.parametrize(
    ("architecture", "settings", "name"),
    [
        ("llama", "", "torch"),
        ("llama", "distributed.collectors=1", "vllm"),
        ("llama", "vllm.kv_cache_gb=4", "vllm"),
        ("llama", "model.kernels=torch", "vllm"),
        ("cohere", "", "vllm"),
        ("cohere", "lora.rank=2 model.frozen_dtype=nf4", "torch"),
    ],
)
def test_the_engine_that_auto_takes_on_a_gpu_with_vllm(architecture, settings, name, model_dir, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda package: True)
    policy = LLMPolicy(tiny.config(model_dir(architecture), *settings.split()))
    assert engines.engine_name(policy.cfg, policy.models.source, torch.device("cuda")) == name
