"""Runs a few small steps of the recipe that `train` runs."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from ding_llm import middleware as mw
from ding_llm._core.failures import withheld
from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.framework.halves import Step
from ding_llm.middleware.metrics import as_list, step_metrics
from ding_llm.policies.learner.microbatch import Splitter
from ding_llm.recipes import _Recipe, _recipe
from ding_llm.rollout.engines import engine_name

from .gap import measure_gap, move_weights
from .memory import held_bytes, peak_bytes
from .record import Failures, Learner, Round, Trial
from .surroundings import heard_warnings, redirect, sigterm_unwinds

_REPLIES, _OFFLINE_ROWS = 24, 8
"""In a step of the trial, at most."""
_REPLY_TOKENS = {"cpu": 512, "cuda": 4096}
_ENOUGH_REPLIES, _ENOUGH_WITHOUT_SIGNAL = 20, 100
"""Fewer would let chance decide a share, or a rare reward pass for a constant one."""


def run_trial(given: Config) -> Trial:
    began, cfg = time.perf_counter(), given.model_copy(deep=True)
    with ExitStack() as stack:
        stack.enter_context(sigterm_unwinds())
        warnings = stack.enter_context(heard_warnings())
        redirect(cfg, stack.enter_context(tempfile.TemporaryDirectory(prefix="ding-llm-doctor-")))
        _say("Loading the data")
        recipe = _recipe(cfg)
        policy = stack.enter_context(closing(recipe.policy))
        real = given.model_copy(deep=True)
        real.train.steps, real.data.epochs = cfg.train.steps, cfg.data.epochs
        limit = min(cfg.rollout.max_new_tokens, _REPLY_TOKENS[policy.device.type])
        trial = Trial(real, policy, getattr(recipe.fetcher, "_dataset", []), limit, warnings=warnings)
        _shrink(cfg)
        stack.callback(setattr, task, "_session", task._session)
        task._session = None  # A notebook's run must not take the trial's policy for its next.
        stack.enter_context(task.start(ctx=OfflineRLContext() if trial.is_offline else OnlineRLContext()))
        conductor = _Conductor(trial, recipe)
        try:
            conductor.run()
        except (Exception, SystemExit) as error:  # Whatever would have ended the run is the trial's result.
            trial.error = error
    trial.seconds = time.perf_counter() - began
    return trial


def _shrink(cfg: Config) -> None:
    """After the checks, which are for the run's own sizes."""
    # Every reply is then of the starting model, and every batch is trained on in the step that sampled it.
    cfg.train.lr = cfg.critic.lr = 0.0
    cfg.train.groups_per_batch, cfg.train.batches_per_step = None, 1
    if cfg.distributed.collectors:  # Without any, the collector is to refuse the setting.
        cfg.distributed.max_staleness = 0
    cfg.train.epochs_per_batch = min(cfg.train.epochs_per_batch, 2)
    cfg.train.schedule, cfg.data.epochs = "constant", None
    cfg.algorithm.max_refills = 0


class _Conductor:
    """The first middleware of the trial. It sets each step's size, and records what came of it."""

    def __init__(self, trial: Trial, recipe: _Recipe) -> None:
        self._trial, self._fetcher, self._cfg = trial, recipe.fetcher, recipe.policy.cfg
        self._timer = mw.StepTimer()
        self._fetched: list[Experience] = []
        self._chain: list[Step] = []
        task.use_wrapper(self._timer).use(self)
        for step in recipe.chain():
            if isinstance(step, mw.interaction_evaluator | mw.offline_evaluator):
                step.close()  # It has loaded and checked its data.
                continue
            task.use(step)
            if not (self._chain or trial.samples):
                task.use(self._note_fetched)
            self._chain.append(step)

    def run(self) -> None:
        trial = self._trial
        _say("Loading the model")
        trial.runtime_bytes = held_bytes(trial.policy.device)
        self._load()
        # A watch would end the trial at a reward's first failures. Here they are to be counted.
        with withheld() as records:
            try:
                task.run(max_step=_ENOUGH_WITHOUT_SIGNAL)
            finally:
                trial.failures = [Failures(*watch.arguments[:2], *each[:2]) for watch, each in records.items()]
                trial.peak_bytes = peak_bytes(trial.policy.device)
        trial.gap, trial.forward_seconds_per_token = measure_gap(trial.policy, trial.rows)
        if trial.samples and trial.gap:
            _say("Moving the weights, and sampling again")
            self._sample_after_update()

    def __call__(self, ctx: Any) -> Iterator[None]:
        trial = self._trial
        groups, samples = self._sizes()
        self._cfg.train.rows_per_batch = self._cfg.rollout.prompts_per_step = self._fetcher._per_step = groups
        if trial.samples:
            self._cfg.rollout.samples_per_prompt = samples
            if trial.reply_limit < trial.cfg.rollout.max_new_tokens:
                ctx.collect_kwargs["max_new_tokens"] = trial.reply_limit
        _say(f"Step {len(trial.rounds) + 1}")
        yield
        rows = list(ctx.rollouts or []) if trial.samples else self._fetched
        learning = self._timer.records[name_of(self._chain[-1])][-1]
        metrics, updates = step_metrics(ctx), len(as_list(ctx.train_output))
        trained = updates and len(ctx.train_data["start"]) - metrics["skipped_rows"] / self._cfg.train.epochs_per_batch
        trial.rounds.append(
            Round(rows, metrics, updates, trained / max(len(rows), 1), task.iteration_seconds, learning)
        )
        task.finish = len(trial.rounds) >= 2 and (trial.is_offline or not rows or self._has_seen_enough())

    def _has_seen_enough(self) -> bool:
        trial, episodes = self._trial, self._trial.episodes
        undecided = trial.needs_rewards and trial.rewards and not (trial.has_signal and len(trial.rewards) > 1)
        undecided = undecided and not all(each.truncated for each in episodes)
        return len(episodes) >= (_ENOUGH_WITHOUT_SIGNAL if undecided else _ENOUGH_REPLIES)

    def _sizes(self) -> tuple[int, int]:
        """Groups, and samples in each. The first step is tiny, so that the two together show how time grows."""
        trial = self._trial
        groups, samples = trial.groups_per_step, trial.cfg.rollout.samples_per_prompt
        if not trial.rounds:
            return 1, min(samples, 4)
        if trial.is_offline:
            return min(groups, _OFFLINE_ROWS), 1
        if not trial.samples:
            samples = len(last_rows(trial.rounds[0].rows))
        else:
            samples = min(samples, max(_REPLIES // groups, 4))
        return min(groups, max(_REPLIES // samples, 1)), samples

    def _note_fetched(self, ctx: Any) -> None:
        if not self._trial.is_offline:
            self._fetched = list(ctx.trajectories)
            return
        self._fetched = [
            Experience(
                row.tokens, np.isin(np.arange(len(row.tokens)), row.actions), group=int(ctx.train_data.group[at])
            )
            for at, row in Splitter(ctx.train_data, None).rows.items()
        ]

    def _load(self) -> None:
        """Everything that would otherwise load within a step, and count as its time."""
        trial, policy = self._trial, self._trial.policy
        if trial.samples:
            trial.engine = engine_name(policy.cfg, policy._models.source, policy.device)
            if not self._cfg.distributed.collectors:
                policy.engine  # noqa: B018
        models = policy._models
        learner, helpers = models.learner, tuple(models.helpers)
        for role in helpers:
            if role == "reference":
                with models.reference():
                    pass
            else:
                getattr(models, role)
        for _ in range(2):  # The first makes the optimizer's state.
            began = time.perf_counter()
            policy._optimizer.zero_grad()
            policy._optimizer.step(0.0)
            seconds = time.perf_counter() - began
        trained = sum(each.numel() for each in policy.sampler_weights().values())
        trial.learner = Learner(learner.shares_prefixes, learner.precision, trained, helpers, seconds)

    def _sample_after_update(self) -> None:
        """Through the run's own collector, and so through its engine and its processes. Nothing is scored."""
        trial, heard = self._trial, len(self._trial.warnings)
        moved = move_weights(trial.policy, trial.rows)
        collector = next(each for each in _members(self._chain) if isinstance(each, mw.rollout_collector))
        self._cfg.rollout.max_turns = min(self._cfg.rollout.max_turns, 2)
        problems = [group[0].problem for group in trial.groups if len(group[0].tokens)]
        ctx = OnlineRLContext(
            problems=problems[: max(2, self._cfg.distributed.collectors)],
            collect_kwargs={"samples_per_prompt": 2, "max_new_tokens": min(trial.reply_limit, 8)},
        )
        with withheld():
            collector(ctx)
        del trial.warnings[heard:]  # They are about a model that was spoilt on purpose.
        if gap := measure_gap(trial.policy, ctx.rollouts, most=len(ctx.rollouts))[0]:
            trial.gap_after_update = gap._replace(moved=moved)


def _members(steps: Any) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _members(getattr(step, "_steps", ()))


def _say(stage: str) -> None:
    print(f"{stage} ...", file=sys.stderr, flush=True)
