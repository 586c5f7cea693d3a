"""Middleware that writes a run's final counters."""

import json
import os
from pathlib import Path

from ding_llm._core.current_run import current_run
from ding_llm.config import Config
from ding_llm.framework import Context, task
from ding_llm.notebook import RunWriter, Session, kernel_host
from ding_llm.storage.run_folder import check_unused, to_json


class final_ctx_saver(RunWriter):
    """When the run ends, writes the context's counters to `<name>/result.json`."""

    writes = ()

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._folder = Path(name).expanduser().absolute()
        self._outputs = [] if (current_run.config or Config()).resume else ["result.json"]
        self.is_rebuilt = kernel_host.has_written(self._folder, self._outputs)
        check_unused(self._folder, [] if self.is_rebuilt else self._outputs)

    def join(self, session: Session, goes_on: bool) -> None:
        self._folder = session.place(self._folder, self._outputs)

    def __call__(self, ctx: Context) -> None:
        task.ensure_finish(self, ctx)

    def on_finish(self, ctx: Context) -> None:
        counters = ("total_step", "train_iter", "last_eval_iter", "env_step", "env_episode", "trained_env_step")
        result = {name: getattr(ctx, name) for name in counters if hasattr(ctx, name)}
        result |= {"eval_value": getattr(ctx, "last_eval_value", None), "version": 1}
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / ".result.json.partial"
        partial.write_text(json.dumps(to_json(result)) + "\n")
        partial.replace(self._folder / "result.json")
