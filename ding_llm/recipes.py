"""Whole runs, as `ding-llm train` makes them. Copy one to change it."""

from typing import Any

from . import middleware as mw
from .buffer import load_tasksets
from .config import Config, ConfigLike, load_config
from .errors import InputError
from .framework import OfflineRLContext, OnlineRLContext, task
from .policies import LLMPolicy
from .policies.presets import max_refills, preset_of
from .rewards import Scorer
from .settings_check import check_settings

__all__ = ["train"]


def train(cfg: ConfigLike) -> Any:
    """Run the config to its end, and return the last context. Bad input is refused before the weights load."""
    cfg = mw.ding_init(load_config(cfg).model_copy(deep=True))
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
    return task.ctx


def _use_online(cfg: Config) -> LLMPolicy:
    stored = cfg.data.rollouts_path
    tasksets = [] if stored else load_tasksets(cfg)
    estimator = mw.advantage_estimator(cfg)
    needs_rewards = "trajectories.reward" in estimator.reads
    # Stored rollouts have their rewards, and are scored again only by a reward that is named.
    rewarded, scorer = cfg.reward or (needs_rewards and not stored), Scorer(cfg)
    for taskset in tasksets if rewarded else ():
        scorer.check(taskset.dataset)
    fetcher: Any = mw.rollout_replayer(cfg) if stored else mw.problem_fetcher(cfg, tasksets)
    refills = not stored and max_refills(cfg)
    if refills and cfg.train.schedule != "constant" and cfg.data.epochs:
        raise InputError("With refills, an epoch has no known number of steps. For a schedule, set only train.steps.")
    cfg.train.steps = cfg.train.steps if refills else fetcher.steps
    policy = LLMPolicy(cfg)
    check_settings(cfg, policy, needs_rewards)
    buffer = mw.experience_buffer(cfg)

    if cfg.eval.path or cfg.eval.split:
        task.use(mw.interaction_evaluator(cfg, policy, reward=scorer.fn))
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
    check_settings(cfg, policy, needs_rewards=False)
    if cfg.eval.path or cfg.eval.split:
        task.use(mw.offline_evaluator(cfg, policy))
    task.use(fetcher)
    task.use(mw.multistep_trainer(policy))
    return policy
