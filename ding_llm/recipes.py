"""Whole runs, as `ding-llm train` makes them. Copy one to change it."""

from typing import Any

from . import middleware as mw
from .buffer import load_tasksets
from .config import Config, ConfigLike
from .errors import InputError
from .framework import OfflineRLContext, OnlineRLContext, task
from .log import logger
from .policies import LLMPolicy
from .policies.presets import max_refills, preset_of
from .rewards import Scorer
from .settings_check import check_settings

__all__ = ["train"]


def train(cfg: ConfigLike) -> Any:
    """Run the config to its end, and return the last context. Bad input is refused before the weights load."""
    # A copy: were the limits that are derived below saved, they would cap a longer run from that config.
    cfg = mw.ding_init(cfg).model_copy(deep=True)
    if cfg.train.steps is None and cfg.data.epochs is None:
        cfg.data.epochs = 1
    online = preset_of(cfg).data == "problems"
    with task.start(ctx=OnlineRLContext() if online else OfflineRLContext()):
        policy = _use_online(cfg) if online else _use_offline(cfg)
        task.use(mw.CkptSaver(policy, cfg.out, cfg.checkpoint.every))
        task.use(mw.jsonl_logger())
        task.use(mw.online_logger(train_show_freq=1) if online else mw.offline_logger(train_show_freq=1))
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    if not task.ctx.train_iter:
        logger.warning("The run made no update, so the saved model is the one that it started from.")
    return task.ctx


def _use_online(cfg: Config) -> LLMPolicy:
    stored = cfg.data.rollouts_path
    tasksets = [] if stored else load_tasksets(cfg)
    estimator = mw.advantage_estimator(cfg)
    needs_rewards = "trajectories.reward" in estimator.reads
    own_rewards = {each.reward for each in cfg.data.tasksets}
    # Stored rollouts have their rewards, and are scored again only by a reward that is named.
    rewarded, scorer = bool(cfg.reward or any(own_rewards) or (needs_rewards and not stored)), Scorer(cfg)
    for taskset in tasksets if rewarded else ():
        scorer.check(taskset.dataset)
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
    buffer = mw.experience_buffer(cfg)
    if cfg.buffer.path and buffer.count(min_version=1):
        raise InputError(
            f"{buffer.name} holds groups of an earlier run, whose versions would pass for this one's. "
            "Choose another buffer.name, or train on them through data.rollouts_path."
        )

    if cfg.eval.path or cfg.eval.split:
        if not cfg.reward and len(own_rewards) > 1:
            raise InputError("The task sets have different rewards. Set reward to the one for evaluation.")
        task.use(
            mw.interaction_evaluator(cfg, policy, reward=scorer.fn if cfg.reward else next(iter(own_rewards), None))
        )
    collect = [fetcher] if stored else [fetcher, mw.rollout_collector(cfg, policy)]
    collect += [mw.reward_mapper(cfg, scorer.fn, policy=policy)] if rewarded else []
    for step in [mw.group_refiller(cfg, *collect)] if refills else collect:
        task.use(step)
    if rewarded and not stored:
        task.use(mw.selector_feedback(fetcher))
    if "reward_baselines" in policy.inputs and not stored:
        task.use(mw.greedy_baseline(cfg, policy, scorer.fn))
    if cfg.buffer.operators or cfg.buffer.input_save_path:
        task.use(mw.experience_operators(cfg))
    task.use(estimator)
    task.use(mw.data_pusher(cfg, buffer))
    mixer = [mw.expert_mixer(cfg)] if "expert_mask" in policy.inputs else []
    task.use(mw.OffPolicyLearner(cfg, policy, buffer, steps=[*mixer, mw.multistep_trainer(policy)]))
    return policy


def _use_offline(cfg: Config) -> LLMPolicy:
    fetcher = mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg))
    cfg.train.steps = fetcher.steps
    policy = LLMPolicy(cfg)
    check_settings(cfg, policy, needs_rewards=False, rewarded=False)
    if cfg.eval.path or cfg.eval.split:
        task.use(mw.offline_evaluator(cfg, policy))
    task.use(fetcher)
    task.use(mw.multistep_trainer(policy))
    return policy
