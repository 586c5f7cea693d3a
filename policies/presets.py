"""What each `algorithm.name` stands for."""

from dataclasses import dataclass, field
from inspect import signature
from typing import Any, Literal

from ding_llm.config import Config
from ding_llm.errors import InputError, one_of

from .advantages import ADVANTAGE_FN
from .losses import POLICY_LOSS_FN


@dataclass(frozen=True)
class Preset:
    """A loss and an advantage function by their registry names, and the data and defaults that go with them."""

    loss: str = "ppo"
    advantage: str | None = "grpo"
    loss_args: dict[str, Any] = field(default_factory=dict)
    data: Literal["problems", "examples", "pairs"] = "problems"
    all_tokens: bool = False
    """Train on whole examples, not only on the replies in them."""
    max_refills: int = 0
    overlong_share: float = 0.0
    """Of `rollout.max_new_tokens`: the default of `algorithm.overlong_buffer_tokens`."""
    normalize_by_episodes: bool = False
    """Multiply the default `normalizer` by the episodes of a minibatch."""


PRESETS = {
    "grpo": Preset(),
    "dr_grpo": Preset("ppo", "opmd", {"loss_agg_mode": "seq-mean-token-sum-norm"}, normalize_by_episodes=True),
    "dapo": Preset(loss_args={"clip_range_high": 0.28, "clip_ratio_c": 10.0}, max_refills=4, overlong_share=0.2),
    "cispo": Preset("cispo"),
    "gspo": Preset("gspo"),
    "sapo": Preset("sapo"),
    "opmd": Preset("opmd", "opmd"),
    "rec": Preset("rec", "rec"),
    "topr": Preset("topr", "reinforce"),
    "asymre": Preset("opmd", "asymre"),
    "sppo": Preset("sppo", "opmd"),
    "raft": Preset("sft", "raft"),
    "mix": Preset("mix"),
    "mix_chord": Preset("mix_chord"),
    "multi_step_grpo": Preset(advantage="step_wise_grpo"),
    "gigpo": Preset(advantage="gigpo"),
    "ppo": Preset(advantage="ppo"),
    "grpo_verl": Preset(advantage="grpo_verl"),
    "reinforceplusplus": Preset(advantage="reinforceplusplus"),
    "rloo": Preset(advantage="rloo"),
    "remax": Preset(advantage="remax"),
    "clipb": Preset(advantage="clipb"),
    "clipv": Preset(advantage="clipv"),
    "on_policy_distill": Preset(advantage="on_policy_distill"),
    "jsd": Preset(advantage="jsd"),
    "sft": Preset("sft", None, data="examples"),
    "cpt": Preset("sft", None, data="examples", all_tokens=True),
    "dpo": Preset("dpo", None, data="pairs"),
}


def preset_of(cfg: Config) -> Preset:
    return PRESETS[one_of("algorithm.name", cfg.algorithm.name, PRESETS)]


def build_loss(cfg: Config) -> Any:
    """The config's loss."""
    preset = preset_of(cfg)
    given = cfg.algorithm.loss_args
    name = cfg.algorithm.loss or preset.loss
    args = preset.loss_args if name == preset.loss else {}
    if "clip_range" in given and name in ("ppo", "gspo"):  # It stands for both bounds, so no default may override it.
        args = args | {"clip_range_low": None, "clip_range_high": None}
    return POLICY_LOSS_FN.build(name, args | given)


def build_advantage(cfg: Config) -> Any:
    """The config's advantage function; None if it has none."""
    preset = preset_of(cfg)
    name = cfg.algorithm.advantage or preset.advantage
    if preset.advantage is None and (name or cfg.algorithm.advantage_args):
        raise InputError(f"{cfg.algorithm.name} has no advantages. Unset algorithm.advantage and its arguments.")
    if name is None:
        return None
    args = cfg.algorithm.advantage_args
    if name in ADVANTAGE_FN and "seed" in signature(ADVANTAGE_FN.get(name)).parameters:
        args = {"seed": cfg.seed} | args
    return ADVANTAGE_FN.build(name, args)


def normalizer(cfg: Config) -> float:
    """The divisor of `seq-mean-token-sum-norm`."""
    if cfg.algorithm.normalizer:
        return cfg.algorithm.normalizer
    if not preset_of(cfg).normalize_by_episodes:
        return cfg.rollout.max_new_tokens
    episodes = cfg.rollout.prompts_per_step * cfg.rollout.samples_per_prompt / cfg.train.minibatches
    return cfg.rollout.max_new_tokens * episodes


def max_refills(cfg: Config) -> int:
    given = cfg.algorithm.max_refills
    return preset_of(cfg).max_refills if given is None else given


def overlong_buffer_tokens(cfg: Config) -> int:
    given = cfg.algorithm.overlong_buffer_tokens
    limit = cfg.rollout.max_new_tokens
    if given is not None and given > limit:
        raise InputError(f"algorithm.overlong_buffer_tokens={given} is above rollout.max_new_tokens={limit}. Lower it.")
    return round(preset_of(cfg).overlong_share * limit) if given is None else given


def corrects_importance(cfg: Config) -> bool:
    """Whether stale tokens are weighed too. Fresh ones are, unless the correction is turned off."""
    given = cfg.algorithm.importance_correction
    return cfg.distributed.max_staleness > 0 if given is None else given
