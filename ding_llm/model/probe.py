"""Finds out which fast paths serve a model exactly, and says so where one does not."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_llm._core.log import logger
from ding_llm.config.schema import ModelConfig
from ding_llm.errors import InputError, first_line

from . import attention
from .cpu.heap import keep_freed_memory
from .cpu.linear import use_fastest_linear, uses_onednn
from .cpu.onednn_cache import limit_onednn_caches
from .gpu.parts import start_gpu_path
from .head import Head
from .language_model import LanguageModel, Row
from .norm import use_fused_norms

# A short trial cannot see what sets in only on long inputs, such as a window that a model applies through its mask
# alone. So prefixes are shared only for these types, each of which the tests compare with the plain path.
SHARING_TYPES = frozenset(
    {
        *("llama", "mistral", "mixtral", "smollm3", "granite", "olmo2", "phi3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        *("gemma", "gemma3_text", "gpt2"),
    }
)
_ROUNDING = {torch.float32: 2e-4, torch.bfloat16: 0.02}


def pick_device(cfg: ModelConfig) -> torch.device:
    if cfg.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(cfg.device)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f"model.device is {cfg.device}, but torch finds {found} GPUs. Set model.device=auto.")
    return device


def pick_compute_dtype(cfg: ModelConfig, device: torch.device) -> torch.dtype:
    if not cfg.autocast or device.type != "cuda":
        return torch.float32
    with torch.cuda.device(device):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


@torch.no_grad()
def prepare(module: Any, cfg: ModelConfig, device: torch.device | None = None) -> LanguageModel:
    """Wrap a loaded model, with every fast path on that gives the same numbers as its own forward.

    `device` is where it is going to run, if the caller has yet to move it there.
    """
    if cfg.fast_path and (device or module.device).type == "cpu" and uses_onednn():
        limit_onednn_caches()
    model = LanguageModel(module, module.device)
    name = type(module).__name__
    tokens = trial_tokens(model)
    rows = [Row(each, np.arange(1, len(each))) for each in (tokens, np.concatenate([tokens[:4], tokens[:1:-1]]))]
    expected = model.logprobs(rows)[0]
    if not agree(expected[:3], expected[len(tokens) - 1 :][:3], model.precision):
        raise InputError(f"{name} lets a token see later ones, so it cannot be trained here. Name a causal LM.")
    if cfg.fast_path:
        model.head = _find_head(model, tokens)
        if model.head is None:
            logger.warning("%s computes its logits in its own way, so they are held whole, not in chunks.", name)
        model.attends_in_c = (device or model.device).type == "cpu"  # The trial of sharing then builds it.
        if obstacle := _obstacle(model) or _try_sharing(model, rows, expected):
            logger.warning("%s takes the plain path, with the same results but no shared prefixes: %s.", name, obstacle)
        model.shares_prefixes = not obstacle
    model.device = device or model.device
    model.compute_dtype = pick_compute_dtype(cfg, model.device)
    start_gpu_path(model, cfg)
    if cfg.fast_path and not model.mode.compiled:
        use_fastest_linear(module)
        use_fused_norms(module)
    if cfg.fast_path and model.device.type == "cpu":
        keep_freed_memory()
    return model


def trial_tokens(model: LanguageModel) -> np.ndarray:
    return np.arange(5, 13) % model.module.get_input_embeddings().weight.shape[0]


def agree(actual: Tensor, expected: Tensor, precision: torch.dtype = torch.float32) -> bool:
    """Equal but for rounding, which grows with the size of the values."""
    if actual.shape != expected.shape:
        return False
    size = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=_ROUNDING[precision] * max(size, 1))


def _find_head(model: LanguageModel, tokens: np.ndarray) -> Head | None:
    from .frozen import FrozenLinear

    module, linear = model.module, model.module.get_output_embeddings()
    if type(linear) not in (nn.Linear, FrozenLinear) or module.base_model is module:
        return None
    config = module.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    head = Head(linear, scale, getattr(config, "final_logit_softcapping", None))
    inputs = {"input_ids": model.tensor(tokens)[None], "use_cache": False}
    # Magnified, so that a cap we do not know of shows even on small logits.
    with linear.register_forward_hook(lambda layer, args, output: output * 100):
        expected = module(**inputs).logits
        try:
            return head if agree(head.logits(module.base_model(**inputs)[0]), expected) else None
        except (RuntimeError, TypeError):
            return None


def _obstacle(model: LanguageModel) -> str | None:
    config = model.module.config
    if config.model_type not in SHARING_TYPES:
        return f"sharing is not verified for the type {config.model_type}"
    if model.head is None:
        return "its output layer is not a plain linear one"
    if config._attn_implementation != "sdpa":
        return "its attention is not plain scaled dot-product attention"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *rope.values()]:
        if isinstance(each, dict) and each.get("rope_type") in ("dynamic", "longrope"):
            return "its position encoding changes with the length of the input"
    if config.model_type == "qwen2_moe" and "sliding_attention" in config.layer_types:
        return "its layers do not pass on their sliding window"
    return None


def _try_sharing(model: LanguageModel, rows: list[Row], expected: Tensor) -> str | None:
    """Guards against a release of transformers that changes how a listed type attends."""
    try:
        attention.install(model.module)
        if agree(replace(model, shares_prefixes=True).logprobs(rows)[0], expected, model.precision):
            return None
        failure = "a trial gave other log-probs"
    except Exception as error:
        failure = f"a trial failed ({first_line(error)})"
    model.module.set_attn_implementation("sdpa")
    return failure
