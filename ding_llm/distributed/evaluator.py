"""Evaluates in a process of its own, while the learner goes on."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from ding_llm.config import Config
from ding_llm.framework import OnlineRLContext, RLContext, Role
from ding_llm.policies import LLMPolicy

from .channels.weights import Weights
from .pool import WorkerPool
from .worker import sampling_config

_COUNTERS = ("train_iter", "env_step", "env_episode")


@dataclass
class _EvaluateHandler:
    """The evaluator's side: evaluates on a context with the learner's counters, and returns its `eval_*` fields."""

    evaluate: Callable[[RLContext], float]
    close_evaluator: Callable[[], None]

    def run(self, counters: dict[str, Any]) -> dict[str, Any]:
        ctx = OnlineRLContext(**counters)
        ctx.eval_value = self.evaluate(ctx)
        return {name: value for name, value in vars(ctx).items() if name.startswith("eval_")}

    def close(self) -> None:
        self.close_evaluator()


class _Running(NamedTuple):
    future: Future[dict[str, Any]]
    counters: dict[str, int]
    """The learner's, when the evaluation began."""


class RemoteEvaluation:
    """The learner's side: runs one evaluation at a time."""

    def __init__(
        self, cfg: Config, policy: LLMPolicy, evaluate: Callable[[RLContext], float], close: Callable[[], None]
    ) -> None:
        self._cfg = cfg
        self._policy = policy
        self._handler = _EvaluateHandler(evaluate, close)
        self._pool: WorkerPool | None = None
        self._running: _Running | None = None

    def start(self, ctx: RLContext) -> None:
        """Begin to evaluate the policy's present weights. This does not wait."""
        if self._pool:
            self._pool.publish_weights()
        else:
            self._pool = WorkerPool(self._cfg, self._policy, Role.EVALUATOR, 1, self._handler)
        counters = {name: getattr(ctx, name) for name in _COUNTERS if hasattr(ctx, name)}
        self._running = _Running(self._pool.submit(counters), counters)

    def finished(self, ctx: RLContext, wait: bool) -> RLContext | None:
        """If an evaluation has ended, put its `eval_*` fields into `ctx`, and return a context as of its beginning.

        If the learner has trained since, that context's `eval_policy` has the weights that were scored.
        """
        pool, running = self._pool, self._running
        if pool is None or running is None:
            return None
        if not wait and not pool.is_ready(running.future):
            return None
        try:
            (eval_fields,) = pool.results([running.future])
        except Exception:
            self.close()
            raise
        self._running = None
        for name, value in eval_fields.items():
            setattr(ctx, name, value)
        then = copy.copy(ctx)
        for name, count in running.counters.items():
            setattr(then, name, count)
        scored = pool.weights
        if scored and (scored.version != self._policy.version or then.train_iter != ctx.train_iter):
            then.eval_policy = self._policy_with(scored)
        return then

    def refresh(self) -> None:
        """Stop an idle evaluator whose copy of the user's objects is out of date, as after a change in a notebook."""
        if self._pool and not self._running and not self._pool.is_up_to_date():
            self.close()

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        self._running = None
        if pool:
            pool.close()

    def _policy_with(self, weights: Weights) -> LLMPolicy:
        """A policy that holds `weights` for a saver. It loads a model only if it is saved, and computes nothing."""
        cfg = sampling_config(self._policy.cfg, self._cfg.distributed)
        policy = LLMPolicy(cfg.replace({"model.device": "cpu", "model.fast_path": False}))
        policy.tokenizer.chat_template = self._policy.tokenizer.chat_template
        weights.load_into(policy, cfg.distributed.timeout_s)
        return policy
