"""Middleware that save the policy and the final counters."""

import json
import os
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any

from ding_llm.framework import Middleware, Role, task
from ding_llm.log import logger
from ding_llm.run_folder import check_unused, claim, to_json
from ding_llm.storage import save_state

from .evaluator import ranking_score


class CkptSaver(Middleware):
    """Saves the policy in `save_dir`: every `train_freq` iterations, at its best evaluation, and at the end.

    `checkpoints/iteration_<n>` and `checkpoints/final` hold `state_dict()`. `checkpoints/eval` and `model` hold what
    `save_model` writes; for a policy without that method, the first holds the state and the second is left out.
    """

    roles = (Role.LEARNER, Role.EVALUATOR)
    writes = ()

    def __init__(
        self, policy: Any, save_dir: str | os.PathLike[str], train_freq: int | None = None, save_finish: bool = True
    ) -> None:
        root = Path(save_dir).expanduser().absolute()
        self._root = root.parent if root.name == "checkpoints" else root
        if task.router.is_active and not task.has_role(Role.LEARNER):  # The rest of the folder is the learner's.
            train_freq, save_finish = None, False
            check_unused(self._root, ["checkpoints/eval"])
        else:
            self._claim = claim(self._root)
            check_unused(self._root, ["checkpoints", "model"])
        self._policy, self._train_freq, self._save_finish = policy, train_freq, save_finish
        self._last_saved: int | None = None
        self._best = -inf

    def __call__(self, ctx: Any) -> None:
        first = ctx.train_iter == 0 and self._last_saved is None
        if self._train_freq and (first or ctx.train_iter - (self._last_saved or 0) >= self._train_freq):
            self._save_state(f"iteration_{ctx.train_iter}")
            self._last_saved = ctx.train_iter
        self.on_evaluation(ctx)
        task.ensure_finish(self, ctx)

    def on_evaluation(self, ctx: Any) -> None:
        if ctx.eval_value is not None and (score := ranking_score(ctx)) > self._best:
            if hasattr(self._policy, "save_model"):
                getattr(ctx, "eval_policy", self._policy).save_model(self._root / "checkpoints" / "eval")
            else:
                self._save_state("eval")
            self._best = score
            logger.info("Kept train iter %d in checkpoints/eval, as the best so far.", ctx.train_iter)

    def on_finish(self, ctx: Any) -> None:
        if not self._save_finish:
            return
        if hasattr(self._policy, "save_model"):
            self._policy.save_model(self._root / "model")
            logger.info("Saved the model in %s.", self._root / "model")
        self._save_state("final")

    def state_dict(self) -> dict[str, Any]:
        return {"last_saved": self._last_saved, "best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_saved, self._best = state["last_saved"], state["best"]

    def _save_state(self, name: str) -> None:
        save_state(getattr(self._policy, "learn_mode", self._policy).state_dict(), self._root / "checkpoints" / name)


class final_ctx_saver(Middleware):
    """When the run ends, writes the context's counters to `<name>/result.json`."""

    writes = ()

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._folder = Path(name).expanduser().absolute()
        check_unused(self._folder, ["result.json"])

    def __call__(self, ctx: Any) -> None:
        task.ensure_finish(self, ctx)

    def on_finish(self, ctx: Any) -> None:
        counters = ("total_step", "train_iter", "last_eval_iter", "env_step", "env_episode", "trained_env_step")
        result = {name: getattr(ctx, name) for name in counters if hasattr(ctx, name)}
        result |= {"eval_value": getattr(ctx, "last_eval_value", None), "version": 1}
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / ".result.json.partial"
        partial.write_text(json.dumps(to_json(result)) + "\n")
        partial.replace(self._folder / "result.json")
