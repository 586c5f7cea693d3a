"""Notices a change to a config key that the policy has already acted on."""

from copy import deepcopy
from typing import Any

from ding_llm.config import Config
from ding_llm.errors import InputError

LOSS_KEYS = (
    "algorithm.name",
    "algorithm.loss",
    "algorithm.loss_args",
    "algorithm.normalizer",
    "algorithm.entropy_coef",
    "algorithm.kl_coef",
    "algorithm.kl_estimator",
    "algorithm.importance_correction",
    "algorithm.importance_cap",
)
ADVANTAGE_KEYS = (
    "algorithm.advantage",
    "algorithm.advantage_args",
    "algorithm.kl_penalty_coef",
    "algorithm.kl_penalty_estimator",
    "algorithm.kl_penalty_target",
)
MODEL_KEYS = ("model", "lora.rank", "lora.alpha", "lora.target_modules")
OPTIMIZER_KEYS = ("train.optimizer", "train.optimizer_args", "train.betas", "train.weight_decay")


class FixedKeys:
    """The keys that are read only once, with the values that they had then."""

    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self._values: dict[str, Any] = {}

    def record(self, keys: tuple[str, ...]) -> None:
        """Record the values of keys that have just been read."""
        self._values |= {key: deepcopy(self._cfg.value_of(key)) for key in keys}

    def check(self) -> None:
        """Raise if a recorded key has changed."""
        if changed := [key for key, value in self._values.items() if self._cfg.value_of(key) != value]:
            raise InputError(
                f"{', '.join(changed)} changed after the policy had read it, so training would ignore that. "
                "Undo the change, or make a new LLMPolicy."
            )
