"""A run's config across a resumption: what the user has changed, and what the run itself had."""

import os
from collections.abc import Mapping
from functools import reduce
from math import inf
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.config.changes import checked_changes, flat
from ding_llm.config.environment import dumped
from ding_llm.errors import InputError


class RunSettings:
    """Its state is the numbers that the user's code has changed in the config, such as an annealed temperature."""

    def __init__(self, cfg: Config | None) -> None:
        self._cfg = cfg
        self.at_start: dict[str, Any] | None = None
        self._plain_at_start: dict[str, Any] = {}
        self._changed_by_user: dict[str, str] = {}
        self._before_failed_step: dict[str, Any] | None = None

    def begin(self) -> None:
        if self._cfg:
            self._plain_at_start = self._cfg.model_dump()
            self.at_start = dumped(self._cfg, only_secrets=True) | {"started_in": os.getcwd()}

    def state_dict(self) -> dict[str, Any]:
        """Only numbers are stored, as a name could choose code."""
        if self._before_failed_step is not None:
            return self._before_failed_step
        if not (self._cfg and self.at_start) or self._cfg.model_dump() == self._plain_at_start:
            return {}
        start = flat(self.at_start)
        now = flat(dumped(self._cfg, only_secrets=True))
        return {key: value for key, value in now.items() if value != start[key] and isinstance(value, int | float)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Undo a step's changes for the checkpoint that follows. The user's config keeps them."""
        self._before_failed_step = dict(state)

    def follow_config(self) -> None:
        """End the effect of `load_state_dict`, as another run begins."""
        self._before_failed_step = None

    def restore(self, state: Mapping[str, Any]) -> None:
        """Make the changes again that the user's code had made before the checkpoint."""
        for key, value in state.items():
            if self._cfg and key not in self._changed_by_user and isinstance(value, int | float):
                *sections, name = key.split(".")
                setattr(reduce(getattr, sections, self._cfg), name, value)

    def resume_from(self, before: Mapping[str, Any] | None, state: Mapping[str, Any]) -> dict[str, str]:
        """Refuse what may not change, and return what does. A run whose limit was raised is no longer `ended`."""
        if not (self._cfg and self.at_start and before):
            return {}
        cfg = self._cfg
        progress = state["progress"]
        changes = self._changed_by_user = checked_changes(before, self.at_start)
        if "train.steps" in changes:
            if not progress["runs"] and (cfg.train.steps or inf) < progress["steps"]:
                key = "data.epochs" if "data.epochs" in changes else "train.steps"
                raise InputError(f"The run has made {progress['steps']} steps, which is beyond this {key}. Raise it.")
            if cfg.train.schedule != "constant" or cfg.train.warmup_ratio:
                logger.info("The learning rate now follows a schedule of %s steps.", cfg.train.steps)
        stop = flat(before)["eval.stop_value"]
        was_reached = stop is not None and state["context"].get("last_eval_value", -inf) >= stop
        if ("eval.stop_value" if was_reached else "data.epochs") in changes:
            progress["ended"] = False
        return changes
