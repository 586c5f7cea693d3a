"""Resumes a run that release 0.1.0 stored as the run that it was.

Some defaults have changed since, so its config gets the former ones as values. Its checkpoints may count a vision tower
as trained, though that never had a gradient, so they lose the tower's moments and adapters.
"""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from torch import Tensor

from ding_llm._core.yaml_text import InvalidYaml, read_run_config
from ding_llm.config import Config
from ding_llm.data.chat.template import CLOCK, ChatTemplate
from ding_llm.data.columns import NO_IMAGES
from ding_llm.model.architecture import skeleton, tower_names
from ding_llm.model.lora import is_mixture
from ding_llm.model.source import ModelSource, model_source

from .learner.models import Models
from .presets import preset_of


def with_former_values(cfg: Config) -> Config:
    """`cfg` itself, after `keep_former_values` for the run that it resumes, if any."""
    if not cfg.resume:
        return cfg
    try:
        stored = read_run_config(Path(cfg.out, "config.yaml").expanduser().read_text(encoding="utf-8"))
    except (OSError, UnicodeError, InvalidYaml):  # Its checkpoint has the config too.
        return cfg
    if isinstance(stored, dict) and {"data", "eval", "lora", "train"} <= stored.keys():
        keep_former_values(cfg, stored, cfg.evaluates)
    return cfg


def keep_former_values(cfg: Config, stored: Mapping[str, Any], evaluates: bool) -> dict[str, Any]:
    """Set the keys that `cfg` leaves unset, and for which its run has the former default. Returns `stored` with those.

    Once the run is saved again, its stored config has the values, and the user's own file still lacks them.
    """
    upgraded = dict(stored)
    needed = _keys_that_matter(cfg, evaluates) if "balance_coef" not in stored["train"] else []
    for key, value in _former_values(cfg, stored).items():
        section_name, name = key.split(".")
        if key in needed and stored[section_name].get(name) is None:
            upgraded[section_name] = {**upgraded[section_name], name: value}
        section = getattr(cfg, section_name)
        is_unset = name not in section.model_fields_set or getattr(section, name) is None
        if is_unset and upgraded[section_name].get(name) == value and key not in cfg.checkpoint.allow_changes:
            setattr(section, name, value)
    return upgraded


def _former_values(cfg: Config, stored: Mapping[str, Any]) -> dict[str, Any]:
    # A template was told the current date. The run keeps the day on which it first resumes.
    variables = stored["data"].get("chat_template_kwargs", cfg.data.chat_template_kwargs)
    return {
        "train.balance_coef": 0.0,
        "lora.target_modules": ["all-linear"],
        "eval.seed": cfg.seed,
        "data.image_key": NO_IMAGES,
        "data.chat_template_kwargs": {CLOCK: variables.get(CLOCK, date.today().isoformat())},
    }


def _keys_that_matter(cfg: Config, evaluates: bool) -> list[str]:
    """The keys whose new default could change this run. To set another would be refused or warned of."""
    keys = []
    if evaluates and preset_of(cfg).data == "problems":
        keys.append("eval.seed")
    reads_rows = not cfg.data.rollouts_path or cfg.data.expert_path or evaluates
    if reads_rows:
        keys.append("data.image_key")
    if cfg.model.path is None:  # The user's own policy.
        return keys
    source = model_source(cfg)
    if reads_rows and source.tokenizer.chat_template and CLOCK in ChatTemplate.of(source.tokenizer).variables():
        keys.append("data.chat_template_kwargs")
    if any(is_mixture(skeleton(trained.config)) for trained in _trained_sources(cfg, source)):
        keys.append("train.balance_coef")
        if cfg.lora.rank and not source.adapter_path:
            keys.append("lora.target_modules")
    return keys


def with_frozen_towers(state: dict[str, Any], cfg: Config, models: Models) -> dict[str, Any]:
    """A policy's state, in which no tower trains unless `model.train_vision` says so."""
    if "train_vision" in state or cfg.model.train_vision:
        return state
    modules = [skeleton(source.config) for source in _trained_sources(cfg, models.source) if source.is_multimodal]
    # A critic's weights have another prefix than a policy's, so towers go by the last part of their name.
    towers = {tower.rpartition(".")[2] for module in modules for tower in tower_names(module)}
    if not towers:
        return state
    state = dict(state)
    if critic := state["critic"]:
        weights = critic["weights"]
        state["critic"] = {
            "weights": _outside(towers, weights),
            "optimizer": _optimizer_outside(towers, weights, critic["optimizer"]),
        }
    trained = state["model"]
    if cfg.lora.rank or models.source.adapter_path:
        state["model"] = _outside(towers, trained)
    else:  # The state also has buffers, each tied weight twice, and what a script has frozen.
        module = models.policy.module if models.loaded("policy") else skeleton(models.source.config)
        parameters = dict(module.named_parameters())
        frozen = {name for name, weight in _outside(towers, parameters).items() if not weight.requires_grad}
        trained = {name: trained[name] for name in parameters if name in trained and name not in frozen}
    state["optimizer"] = _optimizer_outside(towers, trained, state["optimizer"])
    return state


def _trained_sources(cfg: Config, policy: ModelSource) -> list[ModelSource]:
    return [policy, ModelSource(cfg.critic.path, "critic.path")] if cfg.critic.path else [policy]


def _outside(towers: set[str], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if towers.isdisjoint(name.split("."))}


def _optimizer_outside(towers: set[str], trained: Mapping[str, Tensor], optimizer: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's state without the towers' moments. It numbers the `trained` matrices, and then the vectors."""
    moments = optimizer["moments"]
    if len(moments) != len(trained):  # It has made no step, or a script has frozen the towers.
        return optimizer
    kept = _outside(towers, trained)
    numbered = enumerate(sorted(trained, key=lambda name: len(trained[name].shape) <= 1))
    return optimizer | {"moments": dict(enumerate(moments[index] for index, name in numbered if name in kept))}
