"""Finds out which fast paths serve a model exactly, and says so where one does not."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ding_llm._core.log import logger
from ding_llm.config.schema import ModelConfig
from ding_llm.errors import InputError, first_line

from . import attention, recurrent
from .cpu.linear import Linear, use_fastest_linear
from .cpu.parts import start_cpu_path
from .families import why_not_sharing
from .gpu.parts import start_gpu_path
from .head import Head, head_of
from .language_model import LanguageModel
from .layers import text_model
from .norm import use_fused_norms
from .rows import Row
from .vision import IMAGE_TYPES, ProcessImage, Vision

_ROUNDING = {torch.float32: 2e-4, torch.bfloat16: 0.02}
_TRIAL_PREFIX = 4


def pick_device(cfg: ModelConfig) -> torch.device:
    if cfg.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(cfg.device)
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if (device.index or 0) >= gpus:
            raise InputError(f"model.device is {cfg.device}, but torch finds {gpus} GPUs. Set model.device=auto.")
    return device


def pick_compute_dtype(cfg: ModelConfig, device: torch.device) -> torch.dtype:
    if not cfg.autocast or device.type != "cuda":
        return torch.float32
    with torch.cuda.device(device):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


@torch.no_grad()
def prepare(module: Any, cfg: ModelConfig, process_image: ProcessImage | None = None) -> LanguageModel:
    """Wrap a loaded model, with every fast path on that gives the same numbers as its own forward."""
    device = module.device
    model = LanguageModel(module, device)
    if process_image and module.config.model_type in IMAGE_TYPES:
        model.vision = Vision(module, process_image)
    if cfg.fast_path and device.type == "cpu":
        start_cpu_path(model)

    rows = _trial_rows(model)
    expected = model.logprobs(rows)[0]  # No fast path is on yet, so these are the model's own.
    _check_causal(model, rows, expected)
    if cfg.fast_path:
        _start_head(model)
        _start_sharing(model, rows, expected)

    model.compute_dtype = pick_compute_dtype(cfg, device)
    start_gpu_path(model, cfg)
    if cfg.fast_path and not model.mode.compiled:  # The compiler fuses and tunes these by itself.
        use_fastest_linear(module)
        use_fused_norms(module)
    return model


def trial_tokens(model: LanguageModel) -> np.ndarray:
    """A short sequence on which to compare a fast path with the model's own forward."""
    return np.arange(5, 13) % model.module.get_input_embeddings().weight.shape[0]


def agree(actual: Tensor, expected: Tensor, precision: torch.dtype = torch.float32) -> bool:
    """Whether they are equal but for rounding, which grows with the size of the values."""
    if actual.shape != expected.shape:
        return False
    size = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=_ROUNDING[precision] * max(size, 1))


def _trial_rows(model: LanguageModel) -> list[Row]:
    """Two rows that begin alike and then differ."""
    first = trial_tokens(model)
    second = np.concatenate([first[:_TRIAL_PREFIX], first[:1:-1]])
    return [Row(tokens, np.arange(1, len(tokens))) for tokens in (first, second)]


def _check_causal(model: LanguageModel, rows: list[Row], logprobs: Tensor) -> None:
    """Refuses a model that scores the trial rows' common prefix differently in each."""
    first, second = logprobs.split([len(row.actions) for row in rows])
    common = slice(_TRIAL_PREFIX - 1)
    if not agree(first[common], second[common], model.precision):
        name = type(model.module).__name__
        raise InputError(f"{name} lets a token see later ones, so it cannot be trained here. Name a causal LM.")


def _start_head(model: LanguageModel) -> None:
    model.head = _find_head(model)
    if model.head is None:
        name = type(model.module).__name__
        logger.warning("%s computes its logits in its own way, so they are held whole, not in chunks.", name)


def _find_head(model: LanguageModel) -> Head | None:
    """The output layer as a `Head`, if that gives the model's own logits."""
    from .frozen import FrozenLinear

    module = model.module
    linear = module.get_output_embeddings()
    if type(linear) not in (nn.Linear, FrozenLinear, Linear) or text_model(module) is module:
        return None
    head = head_of(module)
    inputs = {"input_ids": model.tensor(trial_tokens(model))[None], "use_cache": False}
    # Magnified, so that a cap we do not know of shows even on small logits.
    with linear.register_forward_hook(lambda layer, args, output: output * 100):
        expected = module(**inputs).logits
        try:
            return head if agree(head.logits(text_model(module)(**inputs)[0]), expected) else None
        except (RuntimeError, TypeError):
            return None


def _start_sharing(model: LanguageModel, rows: list[Row], expected: Tensor) -> None:
    reason = why_not_sharing(model.config.get_text_config())
    if reason is None:
        reason = _try_sharing(model, rows, expected) if model.head else "its output layer is not a plain linear one"
    model.shares_prefixes = reason is None
    if reason is not None:
        name = type(model.module).__name__
        logger.warning("%s takes the plain path, with the same results but no shared prefixes: %s.", name, reason)


def _try_sharing(model: LanguageModel, rows: list[Row], expected: Tensor) -> str | None:
    """Installs our attention and tries it. Returns what went wrong, if anything, and then takes it out again.

    This guards against a release of transformers that changes how a listed type attends.
    """
    own_attention = model.config.get_text_config()._attn_implementation  # noqa: SLF001
    try:
        attention.install(text_model(model.module))
        trial = replace(model, shares_prefixes=True, is_hybrid=recurrent.install(text_model(model.module)))
        if _agrees_on_tree(trial, rows, expected):
            model.is_hybrid = trial.is_hybrid
            return None
        failure = "a trial gave other log-probs"
    except Exception as error:
        failure = f"a trial failed ({first_line(error)})"
    text_model(model.module).set_attn_implementation(own_attention)
    return failure


def _agrees_on_tree(model: LanguageModel, rows: list[Row], expected: Tensor) -> bool:
    """Whether the rows get these log-probs in one pass, and also where recurrent layers go on from a state."""
    if not agree(model.logprobs(rows)[0], expected, model.precision):
        return False
    if not model.is_hybrid:
        return True
    last_tokens = [row._replace(actions=row.actions[-1:]) for row in rows]
    ends = np.cumsum([len(row.actions) for row in rows])
    with model.holding(rows[0].tokens[:_TRIAL_PREFIX]):
        return agree(model.logprobs(last_tokens)[0], expected[model.tensor(ends - 1)], model.precision)
