"""Middleware that writes a run's final counters."""

import json
import os
from pathlib import Path
from typing import Any

from ding_llm._core.current_run import current_run
from ding_llm.config import Config
from ding_llm.framework import Middleware, task
from ding_llm.storage.run_folder import check_unused, to_json

from .session import Session, has_written


class final_ctx_saver(Middleware):
    """When the run ends, writes the context's counters to `<name>/result.json`."""

    writes = ()

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._folder = Path(name).expanduser().absolute()
        self._outputs = [] if (current_run.config or Config()).resume else ["result.json"]
        self._is_rebuilt = has_written(self._folder, self._outputs)
        check_unused(self._folder, [] if self._is_rebuilt else self._outputs)

    def _join(self, session: Session, goes_on: bool) -> None:
        self._folder = session.place(self._folder, self._outputs)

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
