"""Whole runs, as `ding-llm` makes them. Copy one to change it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ding_llm._core.log import logger
from ding_llm._core.waits import waiting_for
from ding_llm.buffer import Store, load_tasksets
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.schema import DistributedConfig, TasksetEntry
from ding_llm.errors import InputError, RunError
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.framework.halves import Step
from ding_llm.middleware.held_out import training_data
from ding_llm.middleware.metrics import step_metrics
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import max_refills, preset_of
from ding_llm.rewards import Scorer
from ding_llm.rollout import Workflows
from ding_llm.settings_check import check_evaluation, check_settings

from . import middleware as mw

__all__ = ["evaluate", "train"]


class _Recipe(NamedTuple):
    """A config that has passed its checks, with its data loaded. The doctor tries the same one that is trained."""

    policy: LLMPolicy
    fetcher: Any
    chain: Callable[[], Iterator[Step]]
    """Makes the middleware up to the trainer, by the config as it then is.

    One at a time, so that the task closes the earlier ones if a later one refuses its settings.
    """


def train(cfg: ConfigLike) -> Any:
    """Run the config to its end, and return the last context. Bad input is refused before the weights load."""
    # A copy: were the limits that are derived below saved, they would cap a longer run from that config.
    cfg = mw.ding_init(cfg).model_copy(deep=True)
    online, limit = preset_of(cfg).data == "problems", cfg.train.steps  # The fetcher ends a run by its epochs.
    with task.start(ctx=OnlineRLContext() if online else OfflineRLContext()):
        policy, _, chain = _recipe(cfg)
        for step in chain():
            task.use(step)
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger(steps=cfg.train.steps))
        task.use(mw.online_logger(train_show_freq=1) if online else mw.offline_logger(train_show_freq=1))
        if cfg.wandb.enable:
            task.use(mw.wandb_logger())
        task.use(mw.progress_bar(cfg.train.steps))
        task.run(max_step=limit)
    policy.close()
    _check_updated(task.ctx)
    return task.ctx


def _check_updated(ctx: Any) -> None:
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


def evaluate(cfg: ConfigLike, run: ConfigLike = None) -> dict[str, Any]:
    """Score the model once on what `eval.*` names, or else on `data.*`, and return the evaluation's output.

    `run` is the config that the model was trained with. Its `model.path` is the reference, for a loss that has one.
    """
    if load_config(cfg).resume:
        raise InputError("An evaluation has nothing to resume. Unset resume.")
    cfg, run = mw.ding_init(cfg).model_copy(deep=True), load_config(run)
    check_evaluation(cfg, run)
    trained = training_data(run if run.model.path else cfg)
    if not cfg.evaluates:
        cfg.eval.path, cfg.eval.subset, cfg.eval.sets = cfg.data.path, cfg.data.subset, cfg.data.tasksets
        cfg.eval.split = cfg.data.split if cfg.data.path else None
    cfg.distributed = DistributedConfig()  # A training run's roles have nothing to do here.
    cfg.train.steps = cfg.train.steps or 1  # Rewards divide by their trainer_state.max_steps.
    online = preset_of(cfg).data == "problems"
    with task.start(ctx=OnlineRLContext() if online else OfflineRLContext()):
        policy = LLMPolicy(cfg)
        evaluator: Any = (
            _evaluator(cfg, policy) if online else mw.offline_evaluator(cfg, policy, reference=_reference(policy, run))
        )
        evaluator.compare_with(trained)
        task.use(evaluator)
        task.use(mw.jsonl_logger(eval_replies=True))
        with waiting_for("the evaluation"):
            evaluator(task.ctx)
    policy.close()
    if online and task.ctx.eval_output["reward"] is None:
        raise RunError("The reward gave no score to any reply of a set, so there is no result. Check what it returns.")
    return dict(task.ctx.eval_output)


def _reference(policy: LLMPolicy, run: Config) -> LLMPolicy | None:
    if "ref_logprob" not in policy.inputs:
        return None
    if run.model.path is None:
        logger.warning(
            "The model is its own reference, so its loss cannot show what it has learned. "
            "Name the run that trained it: ding-llm eval RUN_FOLDER."
        )
        return None
    start = policy.cfg.model_copy(deep=True)
    start.model.path = run.model.path
    return LLMPolicy(start)


def _evaluator(cfg: Config, policy: LLMPolicy) -> mw.interaction_evaluator:
    """Without a `reward`, held-out problems are scored as the task sets are, unless they bring their own way."""
    if not cfg.eval.sets:
        return mw.interaction_evaluator(cfg, policy, reward=cfg.reward or _tasksets_reward(cfg))
    cfg = cfg.model_copy(deep=True)
    for entry in cfg.eval.sets:
        if not (cfg.reward or entry.reward or _may_score_itself(entry) or entry in cfg.data.tasksets):
            entry.reward = _tasksets_reward(cfg)
    return mw.interaction_evaluator(cfg, policy)


def _may_score_itself(entry: TasksetEntry) -> bool:
    return bool(entry.env) or entry.workflow not in (None, "single_turn", "tools")


def _tasksets_reward(cfg: Config) -> Any:
    """What is added to the return of a set's own environment would not score other problems."""
    rewards = {repr(each.reward): each.reward for each in cfg.data.tasksets if not each.env}
    if len(rewards) > 1:
        raise InputError("The task sets have different rewards. Set reward to the one for evaluation, or eval.sets.")
    return next(iter(rewards.values()), None)


def _recipe(cfg: Config) -> _Recipe:
    """Also sets `train.steps` to the length of the run, where that is known."""
    if cfg.train.steps is None and cfg.data.epochs is None:
        cfg.data.epochs = 1
    return _online(cfg) if preset_of(cfg).data == "problems" else _offline(cfg)


def _online(cfg: Config) -> _Recipe:
    stored = cfg.data.rollouts_path
    tasksets = [] if stored else load_tasksets(cfg)
    estimator = mw.advantage_estimator(cfg)
    needs_rewards = "trajectories.reward" in estimator.reads
    # Stored rollouts have their rewards, and are scored again only by a reward that is named.
    rewarded = bool(cfg.reward or any(each.reward for each in cfg.data.tasksets) or (needs_rewards and not stored))
    scorer, workflows = Scorer(cfg), Workflows(cfg)
    for taskset in tasksets:
        unrewarded = workflows.check(taskset.dataset)
        if rewarded:
            scorer.check(taskset.dataset, unrewarded)
    fetcher: Any = mw.rollout_replayer(cfg) if stored else mw.problem_fetcher(cfg, tasksets)
    refills = not stored and max_refills(cfg)
    if refills and cfg.train.schedule != "constant" and cfg.data.epochs:
        raise InputError("With refills, an epoch has no known number of steps. For a schedule, set only train.steps.")
    cfg.train.steps = cfg.train.steps if refills else fetcher.steps
    policy = LLMPolicy(cfg)
    check_settings(cfg, policy, needs_rewards, rewarded)
    adapts = not stored and any(each.takes_feedback for each in fetcher.scheduler.selectors)
    if not (rewarded or stored) and (adapts or cfg.buffer.operators or cfg.buffer.input_save_path):
        raise InputError(f"The curriculum and operators need rewards, which {cfg.algorithm.name} lacks. Set reward.")

    def chain() -> Iterator[Step]:
        buffer = _buffer(cfg)
        if cfg.evaluates:
            yield _evaluator(cfg, policy)
        collect = [fetcher] if stored else [fetcher, mw.rollout_collector(cfg, policy)]
        collect += [mw.reward_mapper(cfg, policy=policy)] if rewarded else []
        yield from [mw.group_refiller(cfg, *collect)] if refills else collect
        if "reward_baselines" in policy.inputs and not stored:
            yield mw.greedy_baseline(cfg, policy)
        if rewarded and not stored:
            yield mw.selector_feedback(fetcher)
        if cfg.buffer.operators or cfg.buffer.input_save_path:
            yield mw.experience_operators(cfg)
        yield estimator
        yield mw.data_pusher(cfg, buffer)
        mixer = [mw.expert_mixer(cfg)] if "expert_mask" in policy.inputs else []
        yield mw.OffPolicyLearner(cfg, policy, buffer, steps=[*mixer, mw.multistep_trainer(policy)])

    return _Recipe(policy, fetcher, chain)


def _buffer(cfg: Config) -> Store:
    buffer = mw.experience_buffer(cfg)
    resumes = cfg.resume and Path(cfg.out, "checkpoints").expanduser().exists()
    if cfg.buffer.path and not resumes and buffer.count(min_version=1):
        raise InputError(
            f"{buffer.name} holds groups of an earlier run, whose versions would pass for this one's. "
            "Choose another buffer.name, or train on them through data.rollouts_path."
        )
    return buffer


def _offline(cfg: Config) -> _Recipe:
    fetcher = mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg))
    cfg.train.steps = fetcher.steps
    policy = LLMPolicy(cfg)
    check_settings(cfg, policy, needs_rewards=False, rewarded=False)

    def chain() -> Iterator[Step]:
        if cfg.evaluates:
            yield mw.offline_evaluator(cfg, policy)
        yield fetcher
        yield mw.multistep_trainer(policy)

    return _Recipe(policy, fetcher, chain)
