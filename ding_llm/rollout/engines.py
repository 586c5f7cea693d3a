"""Makes the engine that a config asks for."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from ding_llm._core.current_run import current_run
from ding_llm.config import Config
from ding_llm.errors import InputError, install_command
from ding_llm.model.families import SHARING_TYPES, WRAPPED_SHARING_TYPES
from ding_llm.model.gpu.parts import wants_triton
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.probe import pick_compute_dtype, pick_device
from ding_llm.model.source import ModelSource

from .eager.engine import DEFAULT_ROWS, TorchEngine
from .engine import Engine
from .vllm.engine import VllmEngine
from .vllm.images import expects_images, why_no_images
from .vllm.weights import why_not_vllm


def engine_name(
    cfg: Config, source: ModelSource, device: torch.device, assume_vllm: bool = False
) -> Literal["torch", "vllm"]:
    """Resolves `rollout.engine`.

    On a GPU, `auto` takes vLLM for collectors and several ranks, if a `vllm` key is set, or if the model has no graph
    engine. It takes the built-in engine wherever vLLM could refuse, also for a model whose images may yet come.
    """
    image_obstacle = why_no_images(cfg, source, device) if source.takes_images else None
    if cfg.rollout.engine == "vllm" and (obstacle := why_not_vllm(cfg, source)):
        raise InputError(obstacle)
    if cfg.rollout.engine == "vllm" and image_obstacle and expects_images(cfg):
        raise InputError(image_obstacle)
    if cfg.rollout.engine != "auto":
        return cfg.rollout.engine
    has_vllm = assume_vllm or find_spec("vllm") is not None
    if device.type != "cuda" or not has_vllm or image_obstacle or why_not_vllm(cfg, source):
        return "torch"
    model_type = source.config.get_text_config().model_type
    has_graphs = wants_triton(cfg.model, device) and model_type in SHARING_TYPES | WRAPPED_SHARING_TYPES
    sets_vllm = bool(cfg.vllm.model_dump(exclude_defaults=True))
    # The built-in engine would need a whole copy of a sharded model.
    is_split = cfg.distributed.collectors or cfg.distributed.learners > 1
    return "vllm" if is_split or sets_vllm or not has_graphs else "torch"


def engine_dtype(cfg: Config, device: torch.device) -> torch.dtype:
    """That of the large matrices, in an engine that has weights of its own."""
    asked = None if cfg.rollout.engine == "torch" else cfg.vllm.args.get("dtype")
    if asked not in (None, "bfloat16"):  # What was rounded to bf16 would be coarse in fp16.
        return torch.float32
    return torch.bfloat16 if asked and cfg.rollout.engine == "vllm" else pick_compute_dtype(cfg.model, device)


def make_engine(
    cfg: Config,
    source: ModelSource,
    model: Callable[[], LanguageModel],
    weights: Callable[[], Mapping[str, Tensor] | None],
    version: int,
    max_rows: Callable[[], int],
    plan_vllm: Callable[[], tuple[Config, list[int]]],
) -> Engine:
    """Starts vLLM, or else the graph engine if the model has the Triton kernels, or else the eager engine.

    `model` loads the policy's own. `weights` gives the current ones, or None while they are those of `source`.
    `plan_vllm` gives `cfg` with vLLM's memory filled in, and the GPUs of the learner's ranks.
    """
    name = engine_name(cfg, source, pick_device(cfg.model))
    if name == "vllm" and find_spec("vllm") is None:
        raise InputError(f"rollout.engine=vllm needs vLLM, which is not installed. Run: {install_command('vllm')}")
    if cfg.distributed.collectors and cfg.distributed.learners == 1 and not current_run.is_among_peers:
        name = "torch"  # Only a script of the user's samples here, and the learner's own model serves for that.
    if name == "vllm":
        planned, gpus_of_ranks = plan_vllm()
        return VllmEngine(planned, source, weights, version, gpus_of_ranks)
    loaded = model()
    rows = cfg.rollout.max_concurrent_samples
    if loaded.kernels.name == "triton":
        from .graph.start import start_graph_engine

        engine = start_graph_engine(loaded, source.context_tokens, rows or max_rows(), version)
        if engine is not None:
            return engine
    return TorchEngine(loaded, source.context_tokens, rows or min(max_rows(), DEFAULT_ROWS), version)
