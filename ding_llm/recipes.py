"""Whole runs, as `ding-llm` makes them. Copy one to change it."""

from dataclasses import dataclass, replace
from typing import Any, cast

from ding_llm import checks
from ding_llm.buffer.curriculum.scheduler import load_tasksets
from ding_llm.config import Config, ConfigLike
from ding_llm.config.checks import enforce, recipe_findings, schedule_findings
from ding_llm.errors import RunError
from ding_llm.evaluation import build_evaluator, evaluate
from ding_llm.framework import OfflineRLContext, OnlineRLContext, RLContext, task
from ding_llm.middleware.metrics import step_metrics
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import max_refills, preset_of
from ding_llm.preflight import check_config

from . import middleware as mw

__all__ = ["evaluate", "train"]


def train(cfg: ConfigLike) -> RLContext:
    """Run the config to its end, and return the last context. Bad settings are refused before anything loads."""
    cfg = mw.ding_init(cfg)
    check_config(cfg)
    online = preset_of(cfg).data == "problems"
    with task.start(ctx=OnlineRLContext() if online else OfflineRLContext()):
        recipe = build_recipe(cfg)
        policy, total_steps = recipe.policy, recipe.cfg.train.steps
        if cfg.evaluates:
            task.use(build_evaluator(recipe.cfg, policy))
        use_training_steps(recipe)
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger(steps=total_steps))
        task.use(mw.online_logger(train_show_freq=1) if online else mw.offline_logger(train_show_freq=1))
        if cfg.wandb.enable:
            task.use(mw.wandb_logger())
        task.use(mw.progress_bar(total_steps))
        task.run(max_step=cfg.train.steps)  # After `data.epochs`, the fetcher ends the run.
    policy.models.outlasts_close = False
    policy.close()
    ctx = cast(RLContext, task.ctx)
    _check_updated(ctx)
    return ctx


def use_training_steps(recipe: "Recipe") -> None:
    """Add the algorithm to the task: the middleware from drawing data to the update of the weights."""
    cfg, policy, fetcher = recipe.cfg, recipe.policy, recipe.fetcher
    checks.mark_checked(policy)
    if recipe.estimator is None:  # SFT, CPT and DPO
        task.use(fetcher)
        task.use(mw.multistep_trainer(policy))
        return

    samples = not cfg.data.rollouts_path
    buffer = mw.experience_buffer(cfg)
    checks.check_store_is_new(cfg, buffer)

    # Draw problems, sample a group of replies to each, and score them.
    collect = [fetcher]
    if samples:
        collect.append(mw.rollout_collector(cfg, policy))
    if recipe.rewarded:
        collect.append(mw.reward_mapper(cfg, policy=policy))
    if recipe.refills:  # DAPO repeats those three until enough groups have unequal rewards.
        task.use(mw.group_refiller(cfg, *collect))
    else:
        for step in collect:
            task.use(step)

    # Turn the rewards into advantages, and store the groups.
    if samples and "reward_baselines" in policy.inputs:  # ReMax
        task.use(mw.greedy_baseline(cfg, policy))
    if samples and recipe.rewarded:
        task.use(mw.selector_feedback(fetcher))
    if cfg.buffer.operators or cfg.buffer.input_save_path:
        task.use(mw.experience_operators(cfg))
    if cfg.algorithm.teacher_hint:  # Self-distillation
        task.use(mw.hinted_teacher(cfg, policy))
    task.use(recipe.estimator)
    task.use(mw.data_pusher(cfg, buffer))

    # Take batches from the buffer, and train on each.
    on_each_batch: list[Any] = []
    if "expert_mask" in policy.inputs:  # MIX and CHORD
        on_each_batch.append(mw.expert_mixer(cfg))
    on_each_batch.append(mw.multistep_trainer(policy))
    task.use(mw.OffPolicyLearner(cfg, policy, buffer, steps=on_each_batch))


@dataclass(frozen=True)
class Recipe:
    """A config that has passed its checks, with its data loaded. The doctor tries the same one that is trained."""

    cfg: Config
    """A copy of the user's, with `train.steps` set to the length of the run where that is known."""
    policy: LLMPolicy
    fetcher: Any
    """The middleware that draws problems, stored rollouts, examples or pairs."""
    estimator: mw.advantage_estimator | None = None
    """None in offline training."""
    rewarded: bool = False
    refills: bool = False


def build_recipe(cfg: Config) -> Recipe:
    """Load and check the data, and make the policy. No weights are loaded yet, and `cfg` stays as it is."""
    unlimited = cfg.train.steps is None and cfg.data.epochs is None
    cfg = cfg.replace({"data.epochs": 1} if unlimited else {})
    return _online_recipe(cfg) if preset_of(cfg).data == "problems" else _offline_recipe(cfg)


def _online_recipe(cfg: Config) -> Recipe:
    samples = not cfg.data.rollouts_path
    tasksets = load_tasksets(cfg) if samples else []
    estimator = mw.advantage_estimator(cfg)
    needs_rewards = "trajectories.reward" in estimator.reads
    rewarded = checks.scores_replies(cfg, needs_rewards)
    checks.check_problems(cfg, tasksets, rewarded)
    fetcher: Any = mw.problem_fetcher(cfg, tasksets) if samples else mw.rollout_replayer(cfg)

    refills = samples and max_refills(cfg) > 0
    enforce(schedule_findings(cfg, refills))
    if not refills:
        cfg = cfg.replace({"train.steps": fetcher.steps})
    policy = LLMPolicy(cfg)

    adaptive = samples and any(selector.takes_feedback for selector in fetcher.scheduler.selectors)
    facts = replace(checks.facts_of(policy, needs_rewards, rewarded), adaptive_selector=adaptive)
    enforce(recipe_findings(cfg, facts))
    return Recipe(cfg, policy, fetcher, estimator, rewarded, refills)


def _offline_recipe(cfg: Config) -> Recipe:
    fetcher = mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg))
    cfg = cfg.replace({"train.steps": fetcher.steps})
    policy = LLMPolicy(cfg)
    enforce(recipe_findings(cfg, checks.facts_of(policy, needs_rewards=False, rewarded=False)))
    return Recipe(cfg, policy, fetcher)


def _check_updated(ctx: RLContext) -> None:
    """Fail a run that has ended without changing the weights."""
    if not ctx.train_iter:
        cause = (
            "No step had a batch to train on: lower train.groups_per_batch, or see in the warnings above why replies "
            "were dropped or unscored."
        )
    elif step_metrics(ctx).get("nonfinite_steps", 0) >= ctx.train_iter:
        cause = "No gradient was finite: check the loss and the rewards."
    else:
        return
    raise RunError(f"The run made no update, so the saved model is the one that it started from. {cause}")
