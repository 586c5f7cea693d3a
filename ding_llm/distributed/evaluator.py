"""Evaluates in a process of its own, while the learner goes on."""

import copy
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ding_llm.config import Config
from ding_llm.framework import Context, OnlineRLContext, RLContext, Role
from ding_llm.model.weight_stream import LazyWeights
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.sharding.parked import ParkedWeights
from ding_llm.storage.checkpoints import saving

from .pool import WorkerPool
from .worker import sampling_config

_COUNTERS = ("train_iter", "env_step", "env_episode")


class Evaluator(Protocol):
    def evaluate(self, ctx: Context) -> float: ...

    def load_reward_models(self) -> None: ...

    def close(self) -> None: ...


@dataclass
class _EvaluateHandler:
    """The evaluator's side: evaluates on a context with the learner's counters, and returns its `eval_*` fields."""

    evaluator: Evaluator

    def load_reward_models(self) -> None:
        self.evaluator.load_reward_models()

    def run(self, counters: dict[str, Any]) -> dict[str, Any]:
        ctx = OnlineRLContext(**counters)
        ctx.eval_value = self.evaluator.evaluate(ctx)
        return {name: value for name, value in vars(ctx).items() if name.startswith("eval_")}

    def close(self) -> None:
        self.evaluator.close()


class _Running(NamedTuple):
    future: Future[dict[str, Any]]
    counters: dict[str, int]
    """The learner's, when the evaluation began."""
    policy: LLMPolicy
    """It has the weights of that time."""


class RemoteEvaluation:
    """The learner's side: runs one evaluation at a time."""

    def __init__(self, cfg: Config, policy: LLMPolicy, evaluator: Evaluator) -> None:
        self._cfg = cfg
        self._policy = policy
        self._handler = _EvaluateHandler(evaluator)
        self._pool: WorkerPool | None = None
        self._running: _Running | None = None

    def start(self, ctx: RLContext) -> None:
        """Begin to evaluate the policy's present weights. This does not wait."""
        if self._pool is None:
            self._pool = WorkerPool(self._cfg, self._policy, Role.EVALUATOR, 1, self._handler)
        scored = self._policy_as_of_now()
        self._pool.publish_weights(scored)
        counters = {name: getattr(ctx, name) for name in _COUNTERS if hasattr(ctx, name)}
        self._running = _Running(self._pool.submit(counters), counters, scored)

    def finished(self, ctx: RLContext, wait: bool) -> RLContext | None:
        """If an evaluation has ended, put its `eval_*` fields into `ctx`, and return a context as of its beginning.

        If the learner has trained since, that context's `eval_policy` has the weights that were scored.
        """
        pool, running = self._pool, self._running
        if pool is None or running is None:
            return None
        try:
            if not wait and not pool.is_ready(running.future):
                return None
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
        if running.policy.version != self._policy.version or then.train_iter != ctx.train_iter:
            then.eval_policy = running.policy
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

    def _policy_as_of_now(self) -> LLMPolicy:
        """A policy that computes nothing, with a copy of the weights on the run's disk.

        The learner trains on, and a saver or an evaluator's replacement may yet need the weights that are scored.
        """
        cfg = sampling_config(self._policy.cfg, self._cfg.distributed)
        policy = LLMPolicy(cfg.replace({"model.device": "cpu", "model.fast_path": False}))
        policy.tokenizer.chat_template = self._policy.tokenizer.chat_template
        with self._policy.lock, saving(Path(cfg.out)):
            parked = ParkedWeights(cfg.out)
            parked.update(self._policy.sampler_weights())
            policy.load_sampler_weights(self._policy.version, LazyWeights(parked.shapes, parked.read))
        return policy
