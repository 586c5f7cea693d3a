"""The accounting of memory against measured peaks, and the sizes that follow from it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from gpu_path import ANY_DEVICE, DEVICE
from transformers import AutoConfig, LlamaConfig, Qwen2Config

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.model import probe, recurrent
from ding_llm.model.gpu import row_head
from ding_llm.model.memory import CUDA_CONTEXT, FP32, sampling_bytes, slot_bytes, state_bytes
from ding_llm.model.rows import Row
from ding_llm.model.shapes import Shapes
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner import sizes
from ding_llm.policies.learner.budget import Device
from ding_llm.policies.learner.footprints import footprints
from ding_llm.policies.learner.sizes import Sizes, fit_sizes, make_budget, sizes_in
from ding_llm.recipes import train
from ding_llm.rollout import engines
from ding_llm.rollout.graph.cache import PagedCache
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


@pytest.mark.extended  # Each takes minutes on a CPU without bf16 instructions.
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


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_the_accounting_bounds_the_measured_peak_of_linear_attention(checkpointing, model_dir, monkeypatch):
    monkeypatch.setattr(probe, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    widths = {"hidden_size": 128, "intermediate_size": 384, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    settings = f"model.device={DEVICE.type}", "model.compile=false", f"train.activation_checkpointing={checkpointing}"
    policy, mask = LLMPolicy(tiny.config(model_dir("qwen3_5_text", **widths, **layers), *settings)), np.arange(513) > 0
    batch = collate([Experience(np.arange(513) % 20 + 5, mask, group=0, reward=0.0, advantages=1.0 * mask)])
    policy.forward(batch)
    measured = peak_bytes(lambda: policy.forward(batch))
    model = footprints(policy.cfg, policy.models.source, (), "float32", torch.bfloat16, False)["policy"]
    assert measured <= model.training_pass(512, checkpointing) <= 1.5 * measured


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "widths"),
    [("gemma3_text", {"intermediate_size": 192}), ("gpt_oss", {"intermediate_size": 64, "num_experts_per_tok": 4})],
)
def test_the_accounting_knows_what_more_norms_and_a_clamped_gate_keep(architecture, widths, model_dir, monkeypatch):
    monkeypatch.setattr(probe, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    heads = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    policy, mask = LLMPolicy(tiny.config(model_dir(architecture, **heads, **layers, **widths))), np.arange(257) > 0
    batch = collate([Experience(np.arange(257) % 20 + 5, mask, group=0, reward=0.0, advantages=1.0 * mask)])
    policy.forward(batch)
    model = footprints(policy.cfg, policy.models.source, (), "float32", torch.bfloat16, False)["policy"]
    assert model.training_pass(256, False) == pytest.approx(peak_bytes(lambda: policy.forward(batch)), rel=0.15)


@pytest.mark.parametrize("architecture", tiny.FAMILIES)
def test_the_cache_and_the_accounting_have_the_sizes_of_the_models_own_tensors(architecture, model_dir):
    model, slots = LLMPolicy(tiny.config(model_dir(architecture))).models.policy, {}

    def attend(layer, query, key, value, settings):
        slots[layer] = torch.stack([key[0], value[0]])
        return query

    model.kernels = replace(model.kernels, tree_attend=lambda tree, start, device: attend)
    model.hidden([Row(np.arange(4), np.array([1]))])
    shapes = Shapes.of(model.config)
    cache = PagedCache(shapes, torch.float32, torch.device("cpu"), 8)
    assert cache.reserve(8, lambda: np.empty(0, np.int64)) and len(cache.layers) == len(model.layers())
    held = {index: layer.shape[1:] for index, layer in enumerate(cache.layers) if layer.numel()}
    assert held == {index: slot.shape for index, slot in slots.items()}
    assert slot_bytes(shapes, torch.float32) == sum(slot.nbytes for slot in slots.values())
    states = [tensor for state in recurrent.blank_snapshot(model.module).values() for tensor in state.values()]
    assert state_bytes(shapes, torch.float32) == sum(tensor.nbytes for tensor in states)


def test_layers_that_reuse_keys_or_are_recurrent_take_no_cache_also_inside_a_wrapper():
    gemma = Shapes.of(AutoConfig.for_model("gemma4", text_config={"num_kv_shared_layers": 18}))
    assert slot_bytes(gemma, torch.bfloat16) == 2 * 2 * 4 * (10 * 256 + 2 * 512)
    qwen = Shapes.of(AutoConfig.for_model("qwen3_5"))
    assert slot_bytes(qwen, torch.bfloat16) == 2 * 2 * 4 * 8 * 256
    assert state_bytes(qwen, torch.bfloat16) == 24 * (4 * 32 * 128 * 128 + 2 * 3 * 8192)


@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("rank", [None, 2])
def test_the_accounting_knows_what_trains_in_a_multimodal_model(rank, train_vision, tmp_path):
    settings = [f"model.train_vision={train_vision}", *["lora.rank=2", "model.frozen_dtype=bfloat16"] * bool(rank)]
    policy = LLMPolicy(tiny.config(tiny_vision.save_model(tmp_path, "qwen2_5_vl"), *settings))
    model = footprints(policy.cfg, policy.models.source, (), "bfloat16", torch.float32, False)["policy"]
    assert model.trained == sum(weight.numel() for weight in policy.model.parameters() if weight.requires_grad)
    base = [weight for name, weight in policy.model.named_parameters() if "lora_" not in name]
    assert model.parameters.bytes_held(model.dtype) == sum(weight.nbytes for weight in base)


def planned(config, gigabytes, *overrides, helpers=()):
    cfg = load_config({}, overrides)
    source = SimpleNamespace(config=config, adapter_rank=None, held_dtype=lambda dtype: dtype)
    given, device = sizes_in(cfg), Device(gigabytes * 1e9, gigabytes * 1e9 - CUDA_CONTEXT)
    budget = make_budget(cfg, source, helpers, given.get("frozen_dtype"), torch.bfloat16, "torch", device)
    return fit_sizes(budget, given), budget


@pytest.mark.parametrize(("dtype", "gigabytes"), [("bfloat16", 24), ("nf4", 16)])
def test_8b_with_lora_and_2048_tokens_fits(dtype, gigabytes):
    settings = "lora.rank=16", f"model.frozen_dtype={dtype}", "train.tokens_per_microbatch=2048"
    chosen, budget = planned(LLAMA_8B, gigabytes, *settings, helpers=["reference"])
    model, room = budget.policy, budget.learner_room - sum(budget.kept().values())
    assert model.parameters.total == 8_030_261_248 and chosen.activation_checkpointing
    assert model.training_pass(2048, True) <= room < model.training_pass(2048, False)
    assert sampling_bytes(model.shapes, torch.bfloat16, chosen.max_concurrent_samples) < room


def test_sizes_follow_the_memory_and_leave_room_for_other_models():
    large, small = (planned(QWEN_1_5B, gigabytes)[0] for gigabytes in (85, 40))
    assert large == Sizes(8192, 1024, False, "bfloat16")
    assert small.activation_checkpointing and small.max_concurrent_samples < 1024
    assert planned(QWEN_1_5B, 85, helpers=["critic"])[0].tokens_per_microbatch < 8192
    assert planned(QWEN_1_5B, 85, "rollout.max_new_tokens=30000")[0].activation_checkpointing
    assert planned(QWEN_1_5B, 40, "rollout.max_new_tokens=30000")[0].tokens_per_microbatch > 512
    given = "train.tokens_per_microbatch=77", "rollout.max_concurrent_samples=5", "train.activation_checkpointing=false"
    assert planned(QWEN_1_5B, 8, *given)[0] == Sizes(77, 5, False, "bfloat16")


def test_a_hybrids_rows_leave_room_for_their_states():
    chosen, budget = planned(AutoConfig.for_model("qwen3_5_text"), 40, "lora.rank=16")
    states = 4 * chosen.max_concurrent_samples * state_bytes(budget.policy.shapes, torch.bfloat16)
    room = 40e9 - sum(budget.kept().values())
    assert room / 4 < states < room


@pytest.fixture
def free_memory(monkeypatch):
    """`free_memory(bytes)` makes the CPU choose its sizes as a GPU with bf16 and so much room does."""
    monkeypatch.setattr(sizes, "follows_memory", lambda device: True)
    monkeypatch.setattr(sizes, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    monkeypatch.setattr(sizes, "total_bytes", lambda device: 1e12)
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
    monkeypatch.setattr(sizes, "total_bytes", lambda device: 1e10)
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
        ("llama", "distributed.learners=2", "vllm"),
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
