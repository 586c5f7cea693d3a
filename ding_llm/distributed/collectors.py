"""The collectors: how the learner hands them a step's problems, and what each of them does with its part."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

from ding_llm._core.failures import withheld
from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.config.schema import RolloutConfig
from ding_llm.data import Experience, Problem
from ding_llm.data.episodes import ENVIRONMENTS
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OnlineRLContext, Role, task
from ding_llm.framework.halves import Stack, Step, push, unwind
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.collection import Collection, GroupSampler, joined_metrics

from .channels.counters import LearnerCounters
from .channels.experiences import Experiences, join
from .evaluation_jobs import EvaluationJob
from .failures import FailureReport, FailureTally, failure_reports
from .pool import WorkerPool


class CollectJob(NamedTuple):
    """Some of a step's problems, for one collector."""

    problems: list[Problem]
    counters: LearnerCounters
    collect_kwargs: dict[str, Any]
    rollout_settings: RolloutConfig
    """The learner's `cfg.rollout` as it is now. The user may change it during a run, as to anneal the temperature."""
    runs_per_group_steps: bool
    """False where the user has called the collector by hand, and will call those steps too."""


class CollectResult(NamedTuple):
    experiences: Experiences
    failures: list[FailureReport]
    rows_with_environment: list[Experience]
    begun: dict[int, Sequence[Any]]
    """What each step that `ends_on_learner` has returned, by its index among the per-group steps."""


class Submission(NamedTuple):
    """The jobs of one step, and the pool that has them."""

    pool: WorkerPool
    futures: list[Future[CollectResult]]


class Collectors:
    """The learner's side. The collectors start when they are first needed, and again after `stop`."""

    def __init__(self, cfg: Config, policy: LLMPolicy, sampler: GroupSampler) -> None:
        self._cfg = cfg
        self._policy = policy
        self._sampler = sampler
        self._per_group_steps: list[Step] = []
        self._pool: WorkerPool | None = None
        self._published_at: tuple[int, ...] | None = None
        self._failures = FailureTally()
        self._wait_seconds = 0.0

    @property
    def are_running(self) -> bool:
        return self._pool is not None

    def set_per_group_steps(self, steps: list[Step]) -> None:
        """Name the middleware that each collector runs on its groups, such as `reward_mapper`."""
        if steps != self._per_group_steps:
            self.stop()
        self._per_group_steps = steps

    def publish_weights(self, ctx: OnlineRLContext) -> None:
        """Send the collectors the learner's weights, unless they have them from earlier in this step."""
        # The version alone would miss a policy that trains in its own way.
        now = self._policy.version, ctx.train_iter, ctx.total_step, task.progress.runs
        if now != self._published_at or not task.is_looping:
            self._published_at = None
            self._running_pool().publish_weights(self._policy)
        self._published_at = now

    def publish_for_evaluation(self) -> None:
        self._running_pool().publish_weights(self._policy)

    def submit(self, ctx: OnlineRLContext, jobs: int) -> Submission:
        """Divide `ctx.problems` into at most `jobs` jobs, and queue them. This does not wait."""
        if self._pool is None:
            self.publish_weights(ctx)
        pool = self._running_pool()
        problems = self._policy.numbered(ctx.problems or [])
        futures = []
        for part in _split(problems, jobs):
            job = CollectJob(part, LearnerCounters.of(ctx), ctx.collect_kwargs, self._cfg.rollout, task.is_looping)
            futures.append(pool.submit(job))
        return Submission(pool, futures)

    def still_hold(self, submission: Submission | None) -> bool:
        """Whether these jobs are with the collectors. Those that were submitted before a `stop` are lost."""
        return submission is not None and submission.pool is self._pool

    def gather(self, submission: Submission) -> Collection:
        """Wait for the jobs and join their results. After an error, the collectors are stopped."""
        began = time.perf_counter()
        try:
            results: list[CollectResult] = submission.pool.results(submission.futures)
            self._failures.record_step([result.failures for result in results])
        except Exception:
            self.stop()
            raise
        self._wait_seconds += time.perf_counter() - began
        for result in results:
            for row in result.rows_with_environment:
                ENVIRONMENTS[row] = _RemoteEnvironment()
        return self._end_steps(results)

    def collect(self, ctx: OnlineRLContext) -> Collection:
        """Divide `ctx.problems` among all collectors, and wait for them."""
        return self.gather(self.submit(ctx, self._cfg.distributed.collectors))

    def evaluate(self, job: EvaluationJob, failures: FailureTally) -> tuple[list[Experience], dict[str, float]]:
        """Divide the job among all collectors, and wait for its rows and for what the rewards have logged.

        It goes ahead of the steps that are queued. No weights change meanwhile, as the learner waits.
        """
        pool = self._running_pool()
        parts = _split(self._policy.numbered(job.problems), self._cfg.distributed.collectors)
        futures = [pool.submit(replace(job, problems=part), first=True) for part in parts]
        try:
            results = pool.results(futures)
        except Exception:
            self.stop()
            raise
        failures.record_step([reports for _, _, reports in results])
        shares = [Collection(rows, [], logged) for rows, logged, _ in results]
        return [row for share in shares for row in share.rollouts], joined_metrics(shares)

    def metrics(self) -> dict[str, Any]:
        """The wait time is that since the last call."""
        pool = self._running_pool()
        metrics = {
            "collectors/wait_time": self._wait_seconds,
            "collectors/weight_sync_time": pool.sync_seconds,
            "collectors/restarts": pool.restarts,
        }
        self._wait_seconds = 0.0
        return metrics

    def stop_if_outdated(self) -> None:
        """Stop collectors whose copy of the user's objects is out of date, as after a change in a notebook."""
        if self._pool and not self._pool.is_up_to_date():
            logger.info("The config, a reward or an environment has changed, so the collectors start again.")
            self.stop()

    def stop(self) -> None:
        pool = self._pool
        self._pool = None
        self._published_at = None
        if pool:
            pool.close()

    def _end_steps(self, results: Sequence[CollectResult]) -> Collection:
        """Join the results, and end the steps that the collectors have begun."""
        ctx = OnlineRLContext()
        join([result.experiences for result in results]).write_to(ctx)
        for index, step in enumerate(self._per_group_steps):
            if ends_on_learner(step):
                step.end_on_learner(ctx, [item for result in results for item in result.begun.get(index, ())])
        return Collection(ctx.rollouts or [], ctx.trajectories or [], ctx.info_for_logging)

    def _running_pool(self) -> WorkerPool:
        if self._pool is None:
            count = self._cfg.distributed.collectors
            also = "".join(f" and run {name_of(step)}" for step in self._per_group_steps)
            logger.info("Starting %d collector(s), which sample%s.", count, also)
            handler = CollectHandler(self._sampler, self._per_group_steps)
            self._pool = WorkerPool(self._cfg, self._policy, Role.COLLECTOR, count, handler)
        return self._pool


@dataclass
class CollectHandler:
    """A collector's side: samples the groups of a job, and runs the per-group steps on them."""

    sampler: GroupSampler
    per_group_steps: Sequence[Step]

    def load_reward_models(self) -> None:
        for step in self.per_group_steps:
            if hasattr(step, "load_reward_models"):
                step.load_reward_models()

    def run(self, job: CollectJob | EvaluationJob) -> Any:
        return job.run() if isinstance(job, EvaluationJob) else self._collect(job)

    def close(self) -> None:
        for step in self.per_group_steps:
            if hasattr(step, "close"):
                step.close()

    def _collect(self, job: CollectJob) -> CollectResult:
        # This process's replica of the config follows the user's, for the sampler and the steps that share it.
        self.sampler.cfg.rollout = job.rollout_settings
        ctx = OnlineRLContext(problems=job.problems, collect_kwargs=job.collect_kwargs, **job.counters._asdict())
        ctx.workflows = self.sampler.workflows
        with withheld() as failures:
            self.sampler.sample(job.problems, job.collect_kwargs).write_to(ctx)
            begun = self._run_per_group_steps(ctx) if job.runs_per_group_steps else {}
        return CollectResult(
            Experiences.of(ctx),
            failure_reports(failures, f"collector {task.router.node_id}"),
            [row for row in ctx.rollouts or [] if row in ENVIRONMENTS],
            begun,
        )

    def _run_per_group_steps(self, ctx: OnlineRLContext) -> dict[int, Sequence[Any]]:
        begun = {}
        backward_halves: Stack = []
        for index, step in enumerate(self.per_group_steps):
            if ends_on_learner(step):
                begun[index] = step.begin_in_collector(ctx)
            else:
                push(backward_halves, step, ctx)
        unwind(backward_halves)
        return begun


def ends_on_learner(step: Step) -> TypeGuard[Middleware]:
    return isinstance(step, Middleware) and step.ends_on_learner


class _RemoteEnvironment:
    """Stands on the learner for an episode's environment, where None would pass for an episode without one."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(
            f"A reward reads `{name}` of an environment, which is in a collector. "
            "Use reward_mapper right after rollout_collector, with nothing in between, so that it runs there too."
        )


def _split(problems: list[Problem], parts: int) -> list[list[Problem]]:
    """Consecutive slices of nearly equal length, of which none is empty."""
    count = len(problems)
    parts = min(parts, count)
    return [problems[count * index // parts : count * (index + 1) // parts] for index in range(parts)]
