"""Turns a config into vLLM's arguments and environment."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.cpu.onednn_cache import users_environment
from ding_llm.model.memory import USABLE_SHARE
from ding_llm.model.source import ModelSource
from ding_llm.model.tensor_files import ADAPTER_FILE, MODEL_FILE, weight_files
from ding_llm.rollout.eager.engine import DEFAULT_ROWS
from ding_llm.rollout.engine import Request

# By default vLLM posts usage statistics, finds its address by way of a public DNS server's, and asks the Hub.
_NO_CONTACT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
CPU_CACHE_GB = 1
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# The arguments that `engine_arguments` sets for any model on any device.
_ALWAYS_FIXED = (
    *("model", "skip_tokenizer_init", "generation_config", "logprobs_mode", "max_logprobs", "tensor_parallel_size"),
    *("distributed_executor_backend", "max_model_len", "max_num_seqs", "gpu_memory_utilization"),
    *("kv_cache_memory_bytes", "enable_sleep_mode", "enable_lora", "weight_transfer_config", "worker_extension_cls"),
)
# In the order in which transformers and peft look for them.
_WEIGHT_FILES = (ADAPTER_FILE, "adapter_model.bin", MODEL_FILE, "pytorch_model.bin")


def sleeps(cfg: Config) -> bool:
    """Whether vLLM gives its memory back while the policy trains. By default it does if they share a process."""
    return not cfg.distributed.collectors if cfg.vllm.sleep is None else cfg.vllm.sleep


def engine_devices(cfg: Config, device: torch.device, gpus_of_ranks: Sequence[int] = ()) -> list[torch.device]:
    """The model's GPU, then those of its other ranks, and then those after it."""
    size = cfg.vllm.tensor_parallel_size
    first = device.index or 0
    if device.type != "cuda":
        return [device] * size
    found = torch.cuda.device_count()
    indices = list(dict.fromkeys([*gpus_of_ranks, *range(first, found)]))
    if size > len(indices):
        raise InputError(
            f"vllm.tensor_parallel_size={size} from cuda:{first} is more than {found} GPUs hold. Lower it."
        )
    return [torch.device("cuda", index) for index in indices[:size]]


def environment(devices: list[torch.device]) -> dict[str, str]:
    # On Blackwell GPUs, vLLM would fetch kernels from this repository.
    values = {"FLASHINFER_CUBINS_REPOSITORY": ""} | users_environment() | _NO_CONTACT
    values["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # It then steps only when told to, so each token's version is known.
    if devices[0].type == "cuda":
        visible = values.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[device.index] if visible else str(device.index) for device in devices]
        return values | {"CUDA_VISIBLE_DEVICES": ",".join(names), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    threads = max(torch.get_num_threads() // len(devices), 1)
    # Even in eager mode it would compile its sampler, at each start and with a C++ compiler.
    defaults = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
    defaults["VLLM_RELOAD_MODE"] = "layerwise"  # The default of 0.35 cannot update the packed weights of CPU kernels.
    return defaults | values | {"OMP_NUM_THREADS": str(threads)}


def engine_arguments(
    cfg: Config, source: ModelSource, device: torch.device, with_tower: bool = False
) -> dict[str, Any]:
    """vLLM's `EngineArgs`: our defaults, then `vllm.args`, then those that the engine relies on."""
    settings = cfg.vllm
    on_gpu = device.type == "cuda"
    rank = source.adapter_rank or cfg.lora.rank
    check_arguments(cfg, rank)
    context = settings.max_context_tokens
    kv_cache_gb = settings.kv_cache_gb or (None if on_gpu else CPU_CACHE_GB)
    fixed: dict[str, Any] = {
        "model": local_folder(source.base_path),
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # The default leaves the temperature out.
        "max_logprobs": 0,  # 0.36 warms up with so many for each token of a long prompt. main.py raises it after that.
        "tensor_parallel_size": settings.tensor_parallel_size,
        "distributed_executor_backend": "mp" if settings.tensor_parallel_size > 1 else "uni",
        "max_model_len": min(context, source.context_tokens or context) if context else -1,  # -1: as much as fits.
        "max_num_seqs": cfg.rollout.max_concurrent_samples or (None if on_gpu else DEFAULT_ROWS),
        "gpu_memory_utilization": settings.gpu_memory_utilization or USABLE_SHARE,
        "kv_cache_memory_bytes": int(kv_cache_gb * 2**30) if kv_cache_gb else None,
        "enable_sleep_mode": on_gpu and sleeps(cfg),
        "enable_lora": bool(rank),
        "worker_extension_cls": "worker_extension.WeightReceiver",
    }
    defaults: dict[str, Any] = {"dtype": _dtype(cfg, on_gpu, bool(rank)), "disable_log_stats": True}
    if not on_gpu:  # Compiling takes minutes there, and prompts share only whole blocks.
        defaults |= {"enforce_eager": True, "block_size": 32}
        fixed["enable_chunked_prefill"] = False  # A seeded request fails there if its prompt is split.
    elif _is_sm100(device) and find_spec("flashinfer_cubin") is None:
        defaults["moe_backend"] = "triton"  # Its first choice there needs kernels that it may not fetch.
    if with_tower:
        fixed |= _tower_arguments(source)
        # vLLM leaves room for the largest image that these settings allow.
        defaults["mm_processor_kwargs"] = dict(cfg.data.image_processor_kwargs)
    elif source.is_multimodal:
        defaults["language_model_only"] = True
    if rank:
        defaults["max_lora_rank"] = min(supported for supported in _LORA_RANKS if supported >= rank)
    _refuse_fixed(cfg, fixed)
    return defaults | settings.args | fixed


def check_arguments(cfg: Config, rank: int | None) -> None:
    """Refuse the settings that vLLM could follow for no model."""
    if rank and rank > _LORA_RANKS[-1]:
        raise InputError(f"vLLM takes LoRA ranks up to {_LORA_RANKS[-1]}. Lower it, or set rollout.engine=torch.")
    _refuse_fixed(cfg, _ALWAYS_FIXED)


def _refuse_fixed(cfg: Config, fixed: Iterable[str]) -> None:
    if taken := sorted(cfg.vllm.args.keys() & set(fixed)):
        raise InputError(f"vllm.args.{taken[0]} is set by the engine, from other keys if at all. Remove it.")


def sampling_fields(request: Request, max_tokens: int, seed: int, top_k: int, top_logprobs: int) -> dict[str, Any]:
    """vLLM's `SamplingParams`, all spelled out, so that no default of vLLM's or the model's shapes a sample."""
    return {
        "n": 1,
        "temperature": request.temperature,
        "seed": seed % 2**63,
        "top_p": request.top_p,
        "top_k": top_k,
        "min_p": request.min_p,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "watermarking": False,
        "min_tokens": 0,
        "max_tokens": max_tokens,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,
        "logprobs": top_logprobs,
        "flat_logprobs": True,
        "detokenize": False,
    }


def local_folder(path: str) -> str:
    """Where the weights of a folder or Hub id are."""
    return os.path.abspath(local_files(path)[0].parent)


def local_files(path: str) -> list[Path]:
    """The files with the weights of a folder or Hub id. They are downloaded here, as vLLM runs offline."""
    with suppress(OSError):
        if files := weight_files(path, _WEIGHT_FILES):
            return list(map(Path, files))
    raise InputError(f"Cannot get the weights of {path}. Name a model's folder, or a Hub id that this machine reaches.")


def _tower_arguments(source: ModelSource) -> dict[str, Any]:
    return {
        "language_model_only": False,
        "limit_mm_per_prompt": {"video": 0},
        "skip_tokenizer_init": False,  # vLLM builds the model's processor, if only to plan its memory.
        "tokenizer": local_folder(source.tokenizer.name_or_path),
        "mm_device_do_normalize": False,  # The pixels come normalized.
        "mm_processor_cache_gb": 0,
    }


def _is_sm100(device: torch.device) -> bool:
    """The B200 and its kin. Other Blackwell GPUs are sm120."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] == 10


def _dtype(cfg: Config, on_gpu: bool, lora: bool) -> str:
    if on_gpu and cfg.model.autocast and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    return "float16" if on_gpu and lora else "float32"  # vLLM's LoRA kernels have no fp32.
