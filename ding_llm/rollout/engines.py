"""Makes the engine that a config asks for."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec

from torch import Tensor

from ..config import Config
from ..errors import InputError, install_command
from ..framework import Parallel
from ..model.language_model import LanguageModel
from ..model.probe import pick_device
from ..model.source import ModelSource
from .engine import Engine
from .torch_engine import TorchEngine
from .vllm_engine import VllmEngine


def make_engine(
    cfg: Config,
    source: ModelSource,
    model: Callable[[], LanguageModel],
    weights: Callable[[], Mapping[str, Tensor] | None],
    version: int,
) -> Engine:
    """`model` loads the policy's own. `weights` gives the current ones, or None while they are those of `source`."""
    name, installed = cfg.rollout.engine, find_spec("vllm") is not None
    if name == "vllm" and not installed:
        raise InputError(f"rollout.engine=vllm needs vLLM, which is not installed. Run: {install_command('vllm')}")
    if cfg.distributed.collectors and not Parallel().is_active:
        name = "torch"  # The learner only evaluates, and has no room for a second copy of the model.
    if name == "vllm" or (name == "auto" and installed and pick_device(cfg.model).type == "cuda"):
        return VllmEngine(cfg, source, weights, version)
    return TorchEngine(model(), source.context_tokens, cfg.rollout.max_concurrent_samples, version)
