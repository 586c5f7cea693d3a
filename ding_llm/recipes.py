"""Whole runs, as `ding-llm train` makes them. Copy one to change it."""

from typing import Any

from . import middleware as mw
from .config import Config, ConfigLike, load_config
from .config.schema import all_keys
from .data import load_problems
from .errors import InputError
from .framework import OfflineRLContext, OnlineRLContext, task
from .policies import LLMPolicy
from .policies.presets import max_refills, preset_of
from .rewards import Scorer

__all__ = ["train"]

_ONLINE_KEYS = ("reward", "algorithm.implicit_kl_coef", "algorithm.max_refills", "algorithm.overlong_buffer_tokens")


def train(cfg: ConfigLike) -> Any:
    """Run the config to its end, and return the last context. Bad input is refused before the weights load."""
    cfg = mw.ding_init(load_config(cfg).model_copy(deep=True))
    if cfg.train.steps is None and cfg.data.epochs is None:
        cfg.data.epochs = 1
    online = preset_of(cfg).data == "problems"
    with task.start(ctx=OnlineRLContext() if online else OfflineRLContext()):
        policy = _use_online(cfg) if online else _use_offline(cfg)
        _check_settings(cfg, policy, online)
        task.use(mw.CkptSaver(policy, cfg.out, cfg.checkpoint.every))
        task.use(mw.jsonl_logger())
        task.use(mw.online_logger(train_show_freq=1) if online else mw.offline_logger(train_show_freq=1))
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    return task.ctx


def _use_online(cfg: Config) -> LLMPolicy:
    problems = load_problems(cfg)
    estimator = mw.advantage_estimator(cfg)
    reward, rewarded = None, cfg.reward or "trajectories.reward" in estimator.reads
    if rewarded:
        scorer = Scorer(cfg)
        scorer.check(problems)
        reward = scorer.fn
    fetcher = mw.problem_fetcher(cfg, problems)
    cfg.train.steps = fetcher.steps
    policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
    if cfg.eval.path:
        task.use(mw.interaction_evaluator(cfg, policy, reward=reward))
    collect: list[Any] = [
        fetcher,
        mw.rollout_collector(cfg, policy),
        *([mw.reward_mapper(cfg, reward, policy)] if rewarded else []),
    ]
    for step in [mw.group_refiller(cfg, *collect)] if max_refills(cfg) else collect:
        task.use(step)
    if "reward_baselines" in policy.inputs:
        task.use(mw.greedy_baseline(cfg, policy, reward))
    task.use(estimator)
    task.use(mw.data_pusher(cfg, buffer))
    mixer = [mw.expert_mixer(cfg)] if "expert_mask" in policy.inputs else []
    task.use(mw.OffPolicyLearner(cfg, policy, buffer, steps=[*mixer, mw.multistep_trainer(policy)]))
    return policy


def _use_offline(cfg: Config) -> LLMPolicy:
    fetcher = mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg))
    cfg.train.steps = fetcher.steps
    policy = LLMPolicy(cfg)
    if cfg.eval.path:
        task.use(mw.offline_evaluator(cfg, policy))
    task.use(fetcher)
    task.use(mw.multistep_trainer(policy))
    return policy


def _check_settings(cfg: Config, policy: LLMPolicy, online: bool) -> None:
    """Refuse settings that this algorithm would ignore, lacks, or cannot keep up with."""
    name, inputs = cfg.algorithm.name, policy.inputs
    used = dict.fromkeys(_ONLINE_KEYS, online) | {
        "algorithm.teacher_path": "teacher_logprobs" in inputs,
        "critic.path": "values" in inputs,
        "data.expert_path": online and "expert_mask" in inputs,
    }
    for key, is_used in used.items():
        section, _, leaf = key.rpartition(".")
        if not is_used and getattr(getattr(cfg, section, cfg), leaf) != all_keys()[key].default:
            raise InputError(
                f"{key} has no effect on algorithm.name={name}. Unset it, or choose an algorithm that uses it."
            )
    if "teacher_logprobs" in inputs and cfg.algorithm.teacher_path is None:
        raise InputError(f"algorithm.name={name} needs a teacher. Set algorithm.teacher_path to a Hub id or a folder.")
    if cfg.algorithm.loss == "dpo" and preset_of(cfg).data != "pairs":
        raise InputError("The loss dpo needs pairs as its data. Set algorithm.name=dpo.")
    collected = cfg.rollout.prompts_per_step
    trained = (cfg.train.groups_per_batch or collected) * cfg.train.batches_per_step
    if online and trained < collected:
        raise InputError(
            f"Each step would collect {collected} groups and train on {trained}, so data would pile up and go stale. "
            "Raise train.groups_per_batch or train.batches_per_step."
        )
