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
    def __init__(self, cfg: Config | None) -> None:
        self._cfg = cfg
        self.at_start: dict[str, Any] | None = None
        self._plain_at_start: dict[str, Any] = {}
        self._changes: dict[str, str] = {}

    def begin(self) -> None:
        if self._cfg:
            self._plain_at_start = self._cfg.model_dump()
            self.at_start = dumped(self._cfg, only_secrets=True) | {"started_in": os.getcwd()}

    def changed_in_run(self) -> dict[str, Any]:
        """Such as an annealed temperature. Only numbers: a name could choose code."""
        if not (self._cfg and self.at_start) or self._cfg.model_dump() == self._plain_at_start:
            return {}
        start, now = flat(self.at_start), flat(dumped(self._cfg, only_secrets=True))
        return {key: each for key, each in now.items() if each != start[key] and isinstance(each, int | float)}

    def restore(self, changed: Mapping[str, Any]) -> None:
        for key, value in changed.items():
            if self._cfg and key not in self._changes and isinstance(value, int | float):
                *sections, name = key.split(".")
                setattr(reduce(getattr, sections, self._cfg), name, value)

    def resume_from(self, before: Mapping[str, Any] | None, state: Mapping[str, Any]) -> dict[str, str]:
        """Refuses what may not change, and opens the task's `state` again if the limit that ended it has."""
        if not (self._cfg and self.at_start and before):
            return {}
        cfg, progress = self._cfg, state["progress"]
        changes = self._changes = checked_changes(before, self.at_start)
        if "train.steps" in changes:
            if not progress["runs"] and (cfg.train.steps or inf) < progress["steps"]:
                key = "data.epochs" if "data.epochs" in changes else "train.steps"
                raise InputError(f"The run has made {progress['steps']} steps, which is beyond this {key}. Raise it.")
            if cfg.train.schedule != "constant":
                logger.info("The learning rate now follows a schedule of %s steps.", cfg.train.steps)
        stop = flat(before)["eval.stop_value"]
        was_reached = stop is not None and state["context"].get("last_eval_value", -inf) >= stop
        if ("eval.stop_value" if was_reached else "data.epochs") in changes:
            progress["ended"] = False
        return changes
