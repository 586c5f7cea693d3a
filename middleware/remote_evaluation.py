"""Evaluates in a process of its own, while the learner goes on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ding_llm.config import Config
from ding_llm.distributed.pool import Pool
from ding_llm.distributed.worker import sampling_config
from ding_llm.framework import OnlineRLContext, Role
from ding_llm.policies import LLMPolicy

_COUNTERS = ("train_iter", "env_step", "env_episode")


@dataclass
class _Work:
    evaluate: Callable[[Any], float]
    close: Callable[[], None]

    def __call__(self, counters: dict[str, int]) -> dict[str, Any]:
        ctx = OnlineRLContext()
        vars(ctx).update(counters)
        ctx.eval_value = self.evaluate(ctx)
        return {name: value for name, value in vars(ctx).items() if name.startswith("eval_")}


class RemoteEvaluation:
    """One evaluation at a time."""

    def __init__(
        self, cfg: Config, policy: LLMPolicy, evaluate: Callable[[Any], float], close: Callable[[], None]
    ) -> None:
        self._cfg, self._policy, self._work = cfg, policy, _Work(evaluate, close)
        self._pool: Pool | None = None
        self._running: tuple[Future[Any], dict[str, int]] | None = None

    def start(self, ctx: Any) -> None:
        if self._pool:
            self._pool.publish()
        else:
            self._pool = Pool(self._cfg, self._policy, Role.EVALUATOR, 1, self._work)
        counters = {name: getattr(ctx, name) for name in _COUNTERS if hasattr(ctx, name)}
        self._running = self._pool.submit(counters), counters

    def finished(self, ctx: Any, wait: bool) -> Any:
        """If an evaluation has ended, its `eval_*` fields go into `ctx`, and a context of its own time is returned."""
        if not (self._pool and self._running) or not (wait or self._pool.is_settled(self._running[0])):
            return None
        (answer, counters), weights = self._running, self._pool.weights
        try:
            vars(ctx).update(self._pool.results([answer])[0])
        except Exception:
            self.close()
            raise
        then, self._running = copy.copy(ctx), None
        vars(then).update(counters)
        if weights and (weights.version, then.train_iter) != (self._policy.version, ctx.train_iter):
            cfg = sampling_config(self._policy.cfg, self._cfg.distributed)
            cfg.model.device = "cpu"
            cfg.model.fast_path = False  # It computes nothing, and the GPU's kernels would not run here.
            then.eval_policy = LLMPolicy(cfg)  # Loads a model only if it is saved.
            then.eval_policy.tokenizer.chat_template = self._policy.tokenizer.chat_template
            then.eval_policy.load_sampler_weights(weights.version, weights.get(cfg.distributed.timeout_s))
        return then

    def refresh(self) -> None:
        if self._pool and not self._running and not self._pool.is_current():
            self.close()

    def close(self) -> None:
        pool, self._pool, self._running = self._pool, None, None
        if pool:
            pool.close()
