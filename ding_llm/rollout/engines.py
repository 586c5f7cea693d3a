"""Makes the engine that a config asks for."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ..config import Config
from ..errors import InputError
from ..model.language_model import LanguageModel
from ..model.source import ModelSource
from .engine import Engine
from .torch_engine import TorchEngine


def make_engine(
    cfg: Config,
    source: ModelSource,
    model: Callable[[], LanguageModel],
    weights: Callable[[], Mapping[str, Tensor] | None],
    version: int,
) -> Engine:
    """`model` loads the policy's own. `weights` gives the current ones, or None while they are those of `source`."""
    if cfg.rollout.engine == "vllm":
        raise InputError("There is no vLLM engine. Set rollout.engine=torch.")
    return TorchEngine(model(), source.context_tokens, cfg.rollout.max_concurrent_samples, version)
