"""The side of a policy that samples: it starts the engine, keeps it up to date, and plays problems on it."""

import gc
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ding_llm._core.signals import interruptible
from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.rollout import Engine, Workflows
from ding_llm.rollout.engines import make_engine
from ding_llm.rollout.options import Sampling
from ding_llm.rollout.vllm.engine import VllmEngine

from .edits import Edits
from .learner.models import Models
from .vllm_share import plan_vllm_share


class Inference:
    def __init__(self, cfg: Config, models: Models) -> None:
        self._cfg = cfg
        self._models = models
        self.engine: Engine | None = None
        """None until it is started, and after `close`."""
        self._edits: Edits | None = None

    @cached_property
    def workflows(self) -> Workflows:
        """The workflows that the config asks for."""
        return Workflows(self._cfg)

    def start_engine(self, version: int) -> Engine:
        models = self._models
        self.engine = make_engine(
            self._cfg,
            models.source,
            models.current_policy,
            models.changed_weights,
            version,
            lambda: models.sizes.max_concurrent_samples,
            lambda: plan_vllm_share(self._cfg, models),
        )
        return self.engine

    def play(
        self, workflows: Workflows, engine: Engine, problems: Sequence[Problem], sampling: Sampling
    ) -> list[Experience]:
        """Run the problems' workflows to their end. An interrupt leaves none of their requests in the engine."""
        source = self._models.source
        was_idle = not engine.pending()
        try:
            with interruptible():
                return workflows.run(source, engine, problems, sampling)
        except KeyboardInterrupt:
            if was_idle and engine.pending():  # The interrupt came before a request could be noted, or aborted.
                self.close()
            raise

    def update_weights(self, version: int) -> None:
        """Tell the engine, if it has started, that the weights have changed."""
        if self.engine is not None:
            self.engine.update_weights(version)
        if self._edits and isinstance(self.engine, VllmEngine):
            self._edits.trained_have_changed()  # This change is no edit.

    def watch(self, module: Any, version: int) -> None:
        """Look for edits to this model from now on, if a sampler may have weights of its own."""
        engine = self._cfg.rollout.engine
        may_be_vllm = engine == "vllm" or (engine == "auto" and self._models.device.type == "cuda")
        if (may_be_vllm or self._has_workers) and (self._edits is None or self._edits.module is not module):
            self._edits = Edits(module, is_untrained=version == 0)

    def send_edits_to_vllm(self, version: int) -> None:
        if self._edits and isinstance(self.engine, VllmEngine):
            self._edits.check_frozen()
            if self._edits.trained_have_changed():
                self.engine.update_weights(version)

    def check_edits_reach_workers(self) -> None:
        if self._edits and self._has_workers:
            self._edits.check_frozen()

    @property
    def _has_workers(self) -> bool:
        return bool(self._cfg.distributed.collectors or self._cfg.distributed.evaluator)

    def sleep(self) -> None:
        """Have an engine that can do so lend its memory to training. It wakes by itself."""
        if self.engine is not None and hasattr(self.engine, "sleep"):  # A user's own engine may lack it.
            self.engine.sleep()

    def sleep_if_idle(self) -> None:
        """The same for a pass without gradient, which a reward or an environment may ask for during a rollout."""
        if self.engine is not None and not self.engine.pending():
            self.sleep()

    def close(self) -> None:
        if self.engine is None:
            return
        try:
            self.engine.close()
        finally:
            self.engine = None
        if self._models.device.type == "cuda":  # The sampler's layers refer to themselves.
            gc.collect()
