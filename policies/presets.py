"""What each `algorithm.name` stands for."""

from dataclasses import dataclass, field
from typing import Any

from ding_llm.config import Config
from ding_llm.errors import InputError, suggest

from .advantages import ADVANTAGE_FN
from .losses import POLICY_LOSS_FN


@dataclass(frozen=True)
class Preset:
    loss: str
    advantage: str
    advantage_args: dict[str, Any] = field(default_factory=dict)


PRESETS = {"grpo": Preset("ppo", "grpo", {"zero_lone_rewards": True})}


def preset_of(cfg: Config) -> Preset:
    name = cfg.algorithm.name
    if name not in PRESETS:
        raise InputError(f"Unknown algorithm.name {name!r}. {suggest(name, PRESETS)}")
    return PRESETS[name]


def build_loss(cfg: Config) -> Any:
    return POLICY_LOSS_FN.build(preset_of(cfg).loss, cfg.algorithm.loss_args)


def build_advantage(cfg: Config) -> Any:
    preset = preset_of(cfg)
    return ADVANTAGE_FN.build(preset.advantage, preset.advantage_args | cfg.algorithm.advantage_args)
