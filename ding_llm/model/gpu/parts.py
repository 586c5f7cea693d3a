"""Turns each part of the GPU's path on if it agrees with the reference path on this device, and off if not."""

import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ding_llm._core.log import logger
from ding_llm.config.schema import ModelConfig
from ding_llm.errors import InputError, import_extra
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.layers import run_in_mode

from . import checks
from .row_head import RowHead

ON = "on"


def wants_triton(cfg: ModelConfig, device: torch.device) -> bool:
    return cfg.fast_path and (cfg.kernels == "triton" or (cfg.kernels == "auto" and device.type == "cuda"))


def wants_compilation(cfg: ModelConfig, device: torch.device) -> bool:
    return cfg.fast_path and (device.type == "cuda" if cfg.compile is None else cfg.compile)


def check_kernels_key(cfg: ModelConfig, device: torch.device) -> None:
    """Refuses `model.kernels=triton` where Triton cannot run."""
    if cfg.fast_path and cfg.kernels == "triton":
        triton = import_extra("triton", "triton", "model.kernels=triton")
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise InputError(
                "On a CPU, model.kernels=triton runs only in Triton's interpreter, which is slow. "
                "Start the program with TRITON_INTERPRET=1, or set model.kernels=auto."
            )


def try_part(model: LanguageModel, name: str, check: Callable[[], Any]) -> bool:
    """Runs a check, which raises if the part must not be used, and notes the outcome in `model.gpu_parts`."""
    model.gpu_parts[name] = ON
    try:
        with torch.cuda.device(model.device if model.device.type == "cuda" else -1):
            check()
    except Exception as error:  # Triton, the compiler and the driver each raise their own kinds.
        logger.debug("The check of %s failed.", name, exc_info=True)
        turn_off(model, name, describe(error))
    return model.gpu_parts[name] == ON


def turn_off(model: LanguageModel, name: str, why: str) -> None:
    model.gpu_parts[name] = f"off: {why}"
    logger.warning("Turned off %s: %s. The run goes on more slowly, with the same results.", name, why)


def describe(error: Exception) -> str:
    message = textwrap.shorten(str(error), 300).rstrip(".")
    return message if isinstance(error, checks.Mismatch) else f"it raised {type(error).__name__} ({message})"


def start_gpu_path(model: LanguageModel, cfg: ModelConfig) -> None:
    """Sets up what scoring and training use. The engine checks its own parts."""
    triton, compilation = wants_triton(cfg, model.device), wants_compilation(cfg, model.device)
    if triton and model.shares_prefixes:
        _start_tree_attention(model)
    elif triton:
        model.gpu_parts["tree attention"] = "off: this model takes the plain path"

    if model.head is not None and (triton or compilation):
        head = RowHead(model.head.linear, model.head.scale, model.head.cap)
        if try_part(model, "row head", lambda: checks.check_row_head(model, head)):
            model.head = head

    if compilation and not model.shares_prefixes:
        model.gpu_parts["compilation"] = "off: this model takes the plain path"
    elif compilation:
        _start_compilation(model)


def _start_tree_attention(model: LanguageModel) -> None:
    if try_part(model, "tree attention", lambda: checks.check_tree_attention(model)):
        from .tree_attention import tree_attend_in_triton

        model.kernels = replace(model.kernels, name="triton", tree_attend=tree_attend_in_triton)


def _start_compilation(model: LanguageModel) -> None:
    for layer in model.layers():
        run_in_mode(layer, model.mode)
    head = replace(model.head, compiled=True) if isinstance(model.head, RowHead) else None

    def check() -> None:
        from .compiled import raising_errors

        with raising_errors():
            checks.check_compiled_layers(model)
            if head is not None:
                checks.check_row_head(model, head)

    if try_part(model, "compilation", check):
        model.mode.compiled = True
        model.head = head or model.head
