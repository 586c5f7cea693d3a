"""Runs a few small steps of the recipe that `train` runs."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from ding_llm import middleware as mw
from ding_llm import notebook
from ding_llm._core.failures import withheld
from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.data import Experience
from ding_llm.data.batch import images_of
from ding_llm.data.episodes import last_rows
from ding_llm.data.offline import OfflineDataset
from ding_llm.evaluation import build_evaluator
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.framework.chain import walk
from ding_llm.middleware.metrics import as_list, step_metrics
from ding_llm.model.weight_stream import shapes_of
from ding_llm.policies import LLMPolicy
from ding_llm.preflight import check_config
from ding_llm.recipes import Recipe, build_recipe, use_training_steps
from ding_llm.rollout.engines import engine_name

from .gap import measure_gap, move_weights
from .isolation import captured_warnings, redirected, sigterm_unwinds
from .memory import held_bytes, peak_bytes
from .record import Failures, Learner, Trial, TrialStep

# The most that a step of the trial has.
_REPLIES = 24
_OFFLINE_ROWS = 8
_REPLY_TOKENS = {"cpu": 512, "cuda": 4096}
# The least that the whole trial has. With fewer, luck would decide a share, or a rare reward pass for a constant one.
_ENOUGH_REPLIES = 20
_ENOUGH_WITHOUT_SIGNAL = 100


def run_trial(cfg: Config) -> Trial:
    """Check the config at its own sizes, as `train` does, and then run its chain at small ones."""
    began = time.perf_counter()
    with ExitStack() as stack:
        stack.enter_context(sigterm_unwinds())
        stack.enter_context(notebook.detached())
        warnings = stack.enter_context(captured_warnings())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ding-llm-doctor-"))

        check_config(cfg)
        _say("Loading the data")
        recipe = build_recipe(redirected(cfg, scratch))
        recipe.policy.close()
        # The policy keeps the run's batch size, by which some losses divide.
        policy = stack.enter_context(closing(LLMPolicy(_without_learning(recipe.cfg))))
        policy.models.outlasts_close = False
        small = _with_small_steps(policy.cfg)
        trial = Trial(
            cfg=cfg.replace({"train.steps": recipe.cfg.train.steps, "data.epochs": recipe.cfg.data.epochs}),
            policy=policy,
            dataset=recipe.fetcher.dataset if recipe.estimator is None else OfflineDataset(),
            reply_limit=min(cfg.rollout.max_new_tokens, _REPLY_TOKENS[policy.device.type]),
            warnings=warnings,
        )

        stack.enter_context(task.start(ctx=OfflineRLContext() if trial.is_offline else OnlineRLContext()))
        if small.evaluates:
            build_evaluator(small, policy).close()  # To build it is to load and check its data.
        _Conductor(trial, replace(recipe, cfg=small, policy=policy)).use_chain()
        try:
            _load_models(trial)
            _run_steps(trial)
            trial.gap, trial.forward_seconds_per_token = measure_gap(policy, trial.rows)
            if trial.samples and trial.gap:
                _sample_after_update(trial)
        except (Exception, SystemExit) as error:  # Whatever would have ended the run is the trial's result.
            trial.error = error
    trial.seconds = time.perf_counter() - began
    return trial


def _without_learning(cfg: Config) -> Config:
    """A copy with which no weight changes, and each batch is trained on in the step that sampled it."""
    changes = {
        "train.lr": 0.0,
        "critic.lr": 0.0,
        "train.schedule": "constant",
        "train.groups_per_batch": None,
        "train.batches_per_step": 1,
        "train.epochs_per_batch": min(cfg.train.epochs_per_batch, 2),
        "data.epochs": None,
        "algorithm.max_refills": 0,
    }
    if cfg.distributed.collectors:  # Without any, the collector is to refuse the setting.
        changes["distributed.max_staleness"] = 0
    return cfg.replace(changes)


def _with_small_steps(cfg: Config) -> Config:
    """A copy whose steps have at most `_REPLIES` replies."""
    groups = cfg.rollout.prompts_per_step
    if cfg.data.rollouts_path:  # The size of stored groups is not known yet.
        return cfg.replace({"rollout.prompts_per_step": min(groups, _REPLIES)})
    samples = min(cfg.rollout.samples_per_prompt, max(_REPLIES // groups, 4))
    groups = min(groups, max(_REPLIES // samples, 1))
    return cfg.replace({"rollout.prompts_per_step": groups, "rollout.samples_per_prompt": samples})


class _Conductor:
    """The first middleware of the trial. It sets each step's size, records what came of it, and ends the trial."""

    def __init__(self, trial: Trial, recipe: Recipe) -> None:
        self._trial = trial
        self._recipe = recipe
        self._timer = mw.StepTimer()
        self._stored_rows: list[Experience] = []

    def use_chain(self) -> None:
        """Add this middleware to the task, and the recipe's after it."""
        recipe = self._recipe
        recipe.fetcher.epochs = None  # The trial may need more rows than a small dataset has.
        task.use_wrapper(self._timer)
        task.use(self)
        if recipe.cfg.data.rollouts_path:
            recipe = replace(recipe, fetcher=task.serial(recipe.fetcher, self._note_stored_rows))
        use_training_steps(recipe)

    def __call__(self, ctx: OnlineRLContext | OfflineRLContext) -> Iterator[None]:
        trial = self._trial
        self._recipe.fetcher.per_step = self._groups()
        if trial.samples:
            if not trial.steps:
                ctx.collect_kwargs["samples_per_prompt"] = min(trial.cfg.rollout.samples_per_prompt, 4)
            if trial.reply_limit < trial.cfg.rollout.max_new_tokens:
                ctx.collect_kwargs["max_new_tokens"] = trial.reply_limit
        _say(f"Step {len(trial.steps) + 1}")
        yield
        trial.steps.append(self._record(ctx))
        task.finish = self._has_seen_enough()

    def _groups(self) -> int:
        """How many to fetch. The first step is tiny, so that it and the next show how time grows with size."""
        trial = self._trial
        if not trial.steps:
            return 1
        if trial.is_offline:
            return min(trial.groups_per_step, _OFFLINE_ROWS)
        if trial.samples:
            return self._recipe.cfg.rollout.prompts_per_step
        group_size = len(last_rows(trial.steps[0].rows))
        return min(trial.groups_per_step, max(_REPLIES // group_size, 1))

    def _note_stored_rows(self, ctx: OnlineRLContext) -> None:
        """Keep the stored rows as they were fetched, as later middleware may drop some."""
        self._stored_rows = list(ctx.trajectories or [])

    def _record(self, ctx: OnlineRLContext | OfflineRLContext) -> TrialStep:
        trial = self._trial
        if trial.is_offline:
            rows = _rows_of(ctx.train_data)
        elif trial.samples:
            rows = list(ctx.rollouts or [])
        else:
            rows = self._stored_rows
        metrics = step_metrics(ctx)
        updates = len(as_list(ctx.train_output))
        trained_rows = 0.0
        if updates:
            skipped = metrics["skipped_rows"] / trial.policy.cfg.train.epochs_per_batch
            trained_rows = len(ctx.train_data["start"]) - skipped
        learning_seconds = self._timer.records[name_of(task.chain[-1])][-1]
        return TrialStep(
            rows, metrics, updates, trained_rows / max(len(rows), 1), task.iteration_seconds, learning_seconds
        )

    def _has_seen_enough(self) -> bool:
        trial = self._trial
        if len(trial.steps) < 2:
            return False
        if trial.is_offline or not trial.steps[-1].rows:
            return True
        episodes = trial.episodes
        no_signal_yet = trial.needs_rewards and trial.rewards and not trial.can_learn
        if no_signal_yet and not all(row.truncated for row in episodes):
            return len(episodes) >= _ENOUGH_WITHOUT_SIGNAL
        return len(episodes) >= _ENOUGH_REPLIES


def _rows_of(batch: Any) -> list[Experience]:
    """The tokens, actions and groups of a batch's rows, as experiences again."""
    rows = []
    for index, (start, images) in enumerate(zip(batch["start"].tolist(), images_of(batch), strict=True)):
        actions = start + np.flatnonzero(batch["action_mask"][index].cpu().numpy())
        if len(actions):
            tokens = batch["tokens"][index, : actions[-1] + 1].cpu().numpy()
            mask = np.isin(np.arange(len(tokens)), actions)
            spans = [span for span in images if span.start < len(tokens)]
            rows.append(Experience(tokens, mask, group=int(batch["group"][index]), images=spans))
    return rows


def _load_models(trial: Trial) -> None:
    """Load everything that would otherwise load within a step, and count as its time."""
    _say("Loading the model")
    policy, models = trial.policy, trial.policy.models
    trial.runtime_bytes = held_bytes()
    if trial.samples:
        trial.engine = engine_name(policy.cfg, models.source, policy.device)
        if not policy.cfg.distributed.collectors:
            policy.engine.sleep()  # It leaves no room for the gradients of the step below.
    learner = models.learner
    if "reference" in models.helpers:
        with models.reference():
            pass
    if "teacher" in models.helpers:
        _ = models.teacher
    if "critic" in models.helpers:
        _ = models.critic
    for _ in range(2):  # The second is timed, as the first makes the optimizer's state.
        began = time.perf_counter()
        models.optimizer.zero_grad()
        models.optimizer.step(0.0)
        optimizer_seconds = time.perf_counter() - began
    trained = sum(shape.numel() for shape in shapes_of(policy.sampler_weights()).values())
    trial.learner = Learner(
        learner.shares_prefixes, learner.precision, trained, tuple(models.helpers), optimizer_seconds
    )


def _run_steps(trial: Trial) -> None:
    # A run would end at a reward's first failures. Here they are to be counted.
    with withheld() as records:
        try:
            task.run(max_step=_ENOUGH_WITHOUT_SIGNAL)
        finally:
            for watch, (errors, attempts, _) in records.items():
                who, what = watch.arguments[:2]
                trial.failures.append(Failures(who, what, errors, attempts))
            trial.peak_bytes = peak_bytes(trial.policy.device)


def _sample_after_update(trial: Trial) -> None:
    """Move the weights, and measure the gap again on a few short replies from the run's engine. Nothing is scored."""
    _say("Moving the weights, and sampling again")
    cfg = trial.policy.cfg
    earlier_warnings = len(trial.warnings)
    moved = move_weights(trial.policy, trial.rows)
    problems = [group[0].problem for group in trial.groups if group[0].problem and len(group[0].tokens)]
    whole_vocabulary = {"top_p": 1, "top_k": 0, "min_p": 0}  # Within a set of one token, any weights agree.
    ctx = OnlineRLContext(
        problems=problems[: max(2, cfg.distributed.collectors)],
        collect_kwargs={"samples_per_prompt": 2, "max_new_tokens": min(trial.reply_limit, 8), **whole_vocabulary},
    )
    if cfg.distributed.collectors:  # The trial's own processes are the ones that must have followed the update.
        collector = next(step for step in walk(task.chain) if isinstance(step, mw.rollout_collector))
    else:
        two_turns = cfg.replace({"rollout.max_turns": min(cfg.rollout.max_turns, 2)})
        collector = mw.rollout_collector(two_turns, trial.policy)
    with withheld():
        collector(ctx)
    del trial.warnings[earlier_warnings:]  # They are about a model that was spoilt on purpose.
    rows = ctx.rollouts or []
    gap, _ = measure_gap(trial.policy, rows, most=len(rows))
    if gap:
        trial.gap_after_update = gap._replace(moved=moved)


def _say(stage: str) -> None:
    print(f"{stage} ...", file=sys.stderr, flush=True)
