"""Chooses how a policy holds its models, and refuses what cannot work with the parts that a script gives it."""

import json
from pathlib import Path
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.config.checks import enforce, optimizer_findings, vision_findings
from ding_llm.config.schema import TrainConfig
from ding_llm.errors import InputError
from ding_llm.model.given import GivenSource
from ding_llm.model.source import ModelSource, named_path, use_source

from .learner.given_models import GivenModels
from .learner.models import Models
from .learner.optimizer_choice import OwnOptimizer

OWN_PARTS_FILE = "own_parts.json"
"""In a saved model's folder: what a script gave its policy, which the run's config does not tell."""
_OPTIMIZER_KEYS = ("optimizer", "optimizer_args", "betas", "weight_decay")


def make_models(cfg: Config, model: Any, tokenizer: Any, optimizer: OwnOptimizer | None) -> Models:
    """From here on, whatever is made from this `cfg` has their tokenizer."""
    _check_processes(cfg, model, tokenizer, optimizer)
    if optimizer is not None:
        _check_optimizer(cfg, model, optimizer)
    source: ModelSource | None = None
    if model is not None:
        source = GivenSource(model, tokenizer, cfg.model.path)
    elif tokenizer is not None:
        source = ModelSource(named_path(cfg), tokenizer=tokenizer)
    use_source(cfg, source)

    if isinstance(source, GivenSource):
        return GivenModels(cfg, source, optimizer)
    if cfg.distributed.learners == 1:
        return Models(cfg, source=source, own_optimizer=optimizer)
    enforce([*vision_findings(cfg), *optimizer_findings(cfg)])
    from .learner.sharding.models import ShardedModels  # Imports FSDP, which takes a while.

    return ShardedModels(cfg, source)


def write_own_parts(models: Models, folder: Path) -> None:
    if parts := models.saved_own_parts():
        (folder / OWN_PARTS_FILE).write_text(json.dumps(parts), encoding="utf-8")


def _check_processes(cfg: Config, model: Any, tokenizer: Any, optimizer: OwnOptimizer | None) -> None:
    """Other processes load what `model.path` names."""
    roles = cfg.distributed
    save_first = "Save the model and tokenizer with save_pretrained and name that folder as model.path"
    if (roles.collectors or roles.evaluator) and (model is not None or tokenizer is not None):
        raise InputError(
            "Collectors and the evaluator would load model.path, not the given model or tokenizer. "
            f"{save_first}, or unset distributed.collectors and distributed.evaluator."
        )
    if model is not None and roles.learners > 1:
        raise InputError(f"The ranks would load model.path, not the given model. {save_first}, or use one learner.")
    if model is not None and cfg.rollout.engine == "vllm":
        raise InputError(f"vLLM would load model.path, not the given model. {save_first}, or unset rollout.engine.")
    if optimizer is not None and roles.learners > 1:
        raise InputError("The ranks cannot share a given optimizer. Use train.optimizer, or distributed.learners=1.")


def _check_optimizer(cfg: Config, model: Any, optimizer: OwnOptimizer) -> None:
    if model is None and not callable(optimizer):
        raise InputError(
            "The optimizer holds the weights of a model that the policy was not given. Pass model= too, or a function "
            "that makes the optimizer of the weights."
        )
    defaults = TrainConfig()
    if keys := [f"train.{name}" for name in _OPTIMIZER_KEYS if getattr(cfg.train, name) != getattr(defaults, name)]:
        logger.warning("The policy was given its optimizer, which does not follow %s.", ", ".join(keys))
