"""Notices a change to a config key that the policy has already acted on."""

from copy import deepcopy
from operator import attrgetter
from typing import Any

from ding_llm.config import Config
from ding_llm.errors import InputError

OF_THE_LOSS = tuple(
    f"algorithm.{name}"
    for name in (
        *("name", "loss", "loss_args", "normalizer", "entropy_coef", "kl_coef", "kl_estimator"),
        *("importance_correction", "importance_cap"),
    )
)
OF_THE_ADVANTAGES = tuple(
    f"algorithm.{name}"
    for name in ("advantage", "advantage_args", "kl_penalty_coef", "kl_penalty_estimator", "kl_penalty_target")
)
OF_THE_MODEL = ("model", "lora.rank", "lora.alpha", "lora.target_modules")
OF_THE_OPTIMIZER = ("train.betas", "train.weight_decay")


class FixedKeys:
    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self._values: dict[str, Any] = {}

    def note(self, keys: tuple[str, ...]) -> None:
        """Takes the values of keys that have just been read."""
        self._values |= {key: deepcopy(attrgetter(key)(self._cfg)) for key in keys}

    def check(self) -> None:
        if changed := [key for key, value in self._values.items() if attrgetter(key)(self._cfg) != value]:
            raise InputError(
                f"{', '.join(changed)} changed after the policy had read it, so training would ignore that. "
                "Undo the change, or make a new LLMPolicy."
            )
