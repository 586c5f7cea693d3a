"""Evaluates in a process of its own, while the learner goes on."""

import copy
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ding_llm.config import Config
from ding_llm.framework import Context, OnlineRLContext, RLContext, Role
from ding_llm.model.saving import save_trained
from ding_llm.model.weight_stream import LazyWeights
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.sharding.parked import ParkedWeights
from ding_llm.policies.own_parts import write_own_parts
from ding_llm.storage.checkpoints import saving
from ding_llm.storage.publish import publishing

from .pool import WorkerPool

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


class ScoredWeights:
    """A policy's weights as they are now, on the run's disk.

    The learner trains on, and a saver or an evaluator's replacement may yet need the weights that are scored.
    """

    def __init__(self, policy: LLMPolicy) -> None:
        self.lock = threading.RLock()
        self._policy = policy
        with policy.lock, saving(Path(policy.cfg.out)):
            self.version = policy.version
            self._parked = ParkedWeights(policy.cfg.out)
            self._parked.update(policy.sampler_weights())

    def sampler_weights(self) -> LazyWeights:
        return LazyWeights(self._parked.shapes, self._parked.read)

    def save_model(self, folder: Path) -> None:
        cfg, models = self._policy.cfg, self._policy.models
        with self.lock, publishing(folder) as unfinished:
            save_trained(models.source, cfg, self.sampler_weights(), unfinished, cfg.lora.save == "merged")
            write_own_parts(models, unfinished)


class _Running(NamedTuple):
    future: Future[dict[str, Any]]
    counters: dict[str, int]
    """The learner's, when the evaluation began."""
    weights: ScoredWeights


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
        scored = ScoredWeights(self._policy)
        self._pool.publish_weights(scored)
        counters = {name: getattr(ctx, name) for name in _COUNTERS if hasattr(ctx, name)}
        self._running = _Running(self._pool.submit(counters), counters, scored)

    def finished(self, ctx: RLContext, wait: bool) -> RLContext | None:
        """If an evaluation has ended, put its `eval_*` fields into `ctx`, and return a context as of its beginning.

        If the learner has trained since, that context's `eval_policy` can save the weights that were scored.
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
        if running.weights.version != self._policy.version or then.train_iter != ctx.train_iter:
            then.eval_policy = running.weights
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
