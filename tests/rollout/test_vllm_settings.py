"""What is decided before vLLM starts. These tests need no vLLM."""

from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.cluster import rendezvous
from ding_llm.model.source import ModelSource
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.eager.engine import TorchEngine
from ding_llm.rollout.vllm.engine import VllmEngine
from ding_llm.rollout.vllm.settings import engine_arguments, engine_devices, environment, local_folder

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def arguments(make_cfg):
    def make(*overrides, device=CPU):
        cfg = make_cfg("model.autocast=false", *overrides)
        return engine_arguments(cfg, ModelSource(cfg.model.path), device)

    return make


def test_auto_takes_the_built_in_engine_on_a_cpu(make_cfg):
    assert isinstance(LLMPolicy(make_cfg("rollout.engine=auto")).engine, TorchEngine)


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_missing_vllm_names_the_install_command(make_cfg):
    with pytest.raises(InputError, match=r'pip install "\.\[vllm\]"'):
        LLMPolicy(make_cfg("rollout.engine=vllm")).rollout([])


@pytest.mark.parametrize("device", [CPU, GPU])
def test_outside_contacts_are_off_whatever_is_inherited(device, monkeypatch):
    expected = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    for name in expected:
        monkeypatch.setenv(name, "")
    assert expected.items() <= environment([device]).items()


def test_engine_sees_only_its_own_gpus(monkeypatch, make_cfg):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert environment([torch.device("cuda", 1), torch.device("cuda", 2)])["CUDA_VISIBLE_DEVICES"] == "5,7"
    with pytest.raises(InputError, match="tensor_parallel_size=64"):
        engine_devices(make_cfg("vllm.tensor_parallel_size=64"), GPU)


def test_engine_takes_the_gpus_of_the_ranks_before_any_others(monkeypatch, make_cfg):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(rendezvous, "gpu_of", lambda device: f"gpu-{device.index}")
    ranks = rendezvous.gpu_indices(["gpu-2", "gpu-0", "on another machine", "gpu-5", "gpu-5"])

    def indices(size):
        devices = engine_devices(make_cfg(f"vllm.tensor_parallel_size={size}"), torch.device("cuda:2"), ranks)
        return [device.index for device in devices]

    assert [indices(1), indices(2), indices(4)] == [[2], [2, 0], [2, 0, 5, 3]]


def test_vllm_is_asked_for_no_logprobs_while_it_warms_up(arguments):
    assert arguments("rollout.top_k=20", device=GPU)["max_logprobs"] == 0


@pytest.mark.parametrize(("capability", "backend"), [((9, 0), None), ((10, 3), "triton")])
def test_experts_need_no_kernels_that_vllm_would_have_to_fetch(capability, backend, arguments, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("ding_llm.rollout.vllm.settings.find_spec", lambda package: None)
    assert arguments(device=GPU).get("moe_backend") == backend


@pytest.fixture
def calls(monkeypatch):
    """What engines ask of a vLLM whose cache holds 200 tokens."""
    made = []

    def call(method, *arguments):
        made.append((method, *arguments))
        return min(200, arguments[0]["max_model_len"] % 10**6) if method == "start" else None

    process = SimpleNamespace(call=call, closed=False)
    monkeypatch.setattr("ding_llm.rollout.vllm.engine.VllmProcess", lambda *arguments: process)
    return made


@pytest.mark.parametrize(("architecture", "level"), [("llama", 2), ("bloom", 1)])
def test_a_model_with_alibi_keeps_its_weights_while_it_sleeps(architecture, level, calls, model_dir):
    cfg = tiny.config(model_dir(architecture))
    VllmEngine(cfg, ModelSource(cfg.model.path), lambda: None).sleep()
    assert calls[-1] == ("sleep", level)


def test_a_context_that_the_cache_cuts_leaves_room_for_a_restart(calls, make_cfg):
    cfg = make_cfg()
    engine = VllmEngine(cfg, ModelSource(cfg.model.path), lambda: None)
    engine._start()
    assert [arguments["max_model_len"] for _, arguments, _ in calls] == [-1, 190]


def test_engine_sleeps_beside_the_learner_and_not_in_a_collector(arguments):
    def plan(*overrides):
        made = arguments(*overrides, device=GPU)
        return made["gpu_memory_utilization"], made["enable_sleep_mode"]

    share = "vllm.gpu_memory_utilization=0.5"
    assert plan(share) == (0.5, True)
    assert plan(share, "vllm.sleep=false") == plan(share, "distributed.collectors=2") == (0.5, False)


def test_arguments_pass_through_unless_the_engine_depends_on_them(arguments):
    assert arguments("vllm.args={block_size: 64}")["block_size"] == 64
    assert arguments("lora.rank=20")["max_lora_rank"] == 32
    assert arguments("vllm.max_context_tokens=9999")["max_model_len"] == 512
    with pytest.raises(InputError, match=r"vllm\.args\.logprobs_mode"):
        arguments("vllm.args={logprobs_mode: raw_logprobs}")
    with pytest.raises(InputError, match="ranks up to 512"):
        arguments("lora.rank=600")


def test_checkpoint_needs_all_its_shards(model_dir):
    AutoModelForCausalLM.from_pretrained(model_dir()).save_pretrained("model", max_shard_size="20KB")
    assert local_folder("./model") == str(Path("model").absolute())
    next(Path("model").glob("*.safetensors")).unlink()
    with pytest.raises(InputError, match="Cannot get the weights"):
        local_folder("./model")
