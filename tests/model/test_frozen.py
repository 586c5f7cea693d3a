"""Frozen weights in bf16 and in 4 bits."""

from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import assert_close, gradient_of
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.model.families import SHARING_TYPES
from ding_llm.model.memory import Parameters
from ding_llm.policies import LLMPolicy

NARROW = ["bfloat16", "nf4"]


def lora_policy(path, dtype, *overrides):
    return LLMPolicy(tiny.config(path, "lora.rank=4", f"model.frozen_dtype={dtype}", *overrides))


def with_trained_adapter(policy):
    torch.manual_seed(0)
    policy.load_sampler_weights(0, {name: 0.1 * torch.randn_like(w) for name, w in policy.sampler_weights().items()})
    return policy


def frozen_bytes(module):
    weights = [weight for weight in module.parameters() if not weight.requires_grad]
    scales = [weight.quant_state.absmax for weight in weights if hasattr(weight, "quant_state")]
    return sum(tensor.nbytes for tensor in weights + scales)


@pytest.mark.parametrize("architecture", [*tiny.FAMILIES, "cohere", "opt", "mamba"])
def test_a_bf16_checkpoint_computes_the_same_when_held_in_bf16(architecture, model_dir):
    path, batch = model_dir(architecture, dtype=torch.bfloat16, hidden_size=48, head_dim=12), tiny.experiences()
    targets = ["lora.target_modules=[in_proj]"] if architecture == "mamba" else []
    narrow, wide = (with_trained_adapter(lora_policy(path, dtype, *targets)) for dtype in ("bfloat16", "float32"))
    has_experts = narrow.models.policy.precision == torch.bfloat16
    assert has_experts == any(".experts." in name for name, _ in narrow.model.named_parameters())
    assert_close(gradient_of(narrow, batch)[0], gradient_of(wide, batch)[0], 0.05 if has_experts else 1e-4)
    assert narrow.models.policy.shares_prefixes == (architecture in SHARING_TYPES)
    assert frozen_bytes(narrow.model) < 0.55 * frozen_bytes(wide.model) or architecture in ("opt", "mamba")


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_nf4_computes_as_its_dequantised_weights_do(architecture, model_dir):
    import bitsandbytes as bnb

    path, batch = model_dir(architecture, dtype=torch.bfloat16, hidden_size=64, head_dim=16), tiny.experiences()
    narrow, wide = (with_trained_adapter(lora_policy(path, dtype)) for dtype in ("nf4", "float32"))
    quantised = {name: w for name, w in narrow.model.named_parameters() if hasattr(w, "quant_state")}
    for name, weight in quantised.items():
        values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state).float()
        wide.model.get_parameter(name).data = values.T.contiguous() if architecture == "gpt2" else values
    assert len(quantised) >= 8
    assert_close(gradient_of(narrow, batch)[0], gradient_of(wide, batch)[0], 0.02)
    assert tiny.run_loop(narrow.cfg, narrow)[0]["logprob_gap"] < 1e-4


@pytest.mark.parametrize("dtype", ["float32", *NARROW])
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "qwen3_moe"])
def test_the_accounting_knows_the_bytes_held(architecture, dtype, model_dir):
    targets = ["c_attn"] if architecture == "gpt2" else ["q_proj", "o_proj"]
    policy = lora_policy(model_dir(architecture), dtype, f"lora.target_modules={targets}")
    counts = Parameters.of(policy.models.source.config, 4, targets)
    assert counts.bytes_held(dtype) == frozen_bytes(policy.model)
    assert counts.adapter == sum(weight.numel() for weight in policy.sampler_weights().values())


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 2.1), pytest.param("nf4", 1.0, marks=pytest.mark.extended)])
def test_bytes_for_each_parameter_of_a_real_model(dtype, limit):
    policy = lora_policy("HuggingFaceTB/SmolLM2-135M-Instruct", dtype, "lora.rank=8")
    adapter = sum(weight.nbytes for weight in policy.sampler_weights().values())
    assert (frozen_bytes(policy.model) + adapter) / 134_515_008 <= limit and policy.models.policy.shares_prefixes


@pytest.mark.parametrize("dtype", NARROW)
def test_reference_teacher_and_critic_are_held_narrow_and_what_trains_is_not(dtype, make_cfg, model_dir):
    settings = f"model.frozen_dtype={dtype}", f"algorithm.teacher_path={model_dir(seed=1)}", "algorithm.kl_coef=0.1"
    policy = LLMPolicy(make_cfg("algorithm.name=jsd", *settings))
    assert tiny.run_loop(policy.cfg, policy)[0]["grad_norm"] > 0
    whole = sum(weight.nbytes for weight in policy.model.parameters())
    assert {weight.dtype for weight in policy.model.parameters()} == {torch.float32}
    assert all(frozen_bytes(model.module) < 0.55 * whole for model in (policy.models.teacher, policy.models._reference))

    policy = lora_policy(model_dir(), dtype, "algorithm.name=ppo")
    assert tiny.run_loop(policy.cfg, policy, lambda completions: [1.0] * len(completions))[0]["critic/grad_norm"] > 0
    assert frozen_bytes(policy.models.critic._model.module) < 0.55 * whole


@pytest.mark.parametrize("dtype", NARROW)
def test_merging_uses_the_checkpoints_own_weights_and_adapters_load_unrounded(dtype, model_dir):
    policy, wide = (with_trained_adapter(lora_policy(model_dir(), held)) for held in (dtype, "float32"))
    policy.save_model("merged", merged=True)
    wide.save_model("expected", merged=True)
    merged, expected = (load_file(Path(folder, "model.safetensors")) for folder in ("merged", "expected"))
    torch.testing.assert_close(merged, expected, rtol=0, atol=0)
    assert not hasattr(AutoModelForCausalLM.from_pretrained("merged").config, "quantization_config")

    policy.save_model("adapter", merged=False)
    continued = LLMPolicy(tiny.config("adapter", f"model.frozen_dtype={dtype}"))
    torch.testing.assert_close(continued.sampler_weights(), policy.sampler_weights(), rtol=0, atol=0)


def test_no_widened_weight_is_kept_for_the_backward_pass(model_dir):
    policy, kept = lora_policy(model_dir(), "bfloat16"), []
    layer = policy.model.model.layers[0].mlp.up_proj.base_layer
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.dtype) or tensor, lambda x: x):
        layer(torch.ones(3, 32, requires_grad=True))
    assert kept == [torch.bfloat16]


def test_loading_makes_no_fp32_matrix(model_dir, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # Other threads would not be seen.
    source, made = lora_policy(model_dir(dtype=torch.bfloat16), "bfloat16").models.source, set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape == (48, 32) and not result.is_meta:
                made.add(result.dtype)
            return result

    monkeypatch.setattr("ding_llm.model.frozen.hold_narrow", lambda module: None)
    with Watch():
        source.load_weights(torch.device("cpu"), "bfloat16")
    assert made == {torch.bfloat16}


@pytest.mark.parametrize(
    ("setting", "message"),
    [("rollout.engine=vllm", "vLLM cannot sample from an nf4 base"), ("distributed.learners=2", "Sharded learners")],
)
def test_what_cannot_serve_nf4_is_refused(setting, message, model_dir):
    with pytest.raises(InputError, match=message):
        lora_policy(model_dir(), "nf4", setting).engine  # noqa: B018


def test_training_a_weight_that_is_held_in_bf16_is_refused(model_dir):
    policy = lora_policy(model_dir(), "bfloat16")
    policy.model.lm_head.requires_grad_()
    with pytest.raises(InputError, match=r"model\.frozen_dtype=float32"):
        policy.forward(collate(tiny.experiences()))
