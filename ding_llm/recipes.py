"""Whole runs, as `ding-llm train` makes them. Copy one to change it."""

from typing import Any

from . import middleware as mw
from .config import ConfigLike, load_config
from .data import load_problems
from .errors import InputError
from .framework import OnlineRLContext, task
from .policies import LLMPolicy
from .rewards import Scorer

__all__ = ["train"]


def train(cfg: ConfigLike) -> Any:
    """Run the config to its end, and return the last context."""
    cfg = mw.ding_init(load_config(cfg).model_copy(deep=True))
    if cfg.train.steps is None and cfg.data.epochs is None:
        cfg.data.epochs = 1
    # All that can be wrong with the input is checked before the weights load, the quickest first.
    trained = (cfg.train.groups_per_batch or cfg.rollout.prompts_per_step) * cfg.train.batches_per_step
    if trained < cfg.rollout.prompts_per_step:
        raise InputError(
            f"Each step would collect {cfg.rollout.prompts_per_step} groups and train on {trained}, so data would pile "
            "up and go stale. Raise train.groups_per_batch or train.batches_per_step."
        )
    problems = load_problems(cfg)
    scorer = Scorer(cfg)
    scorer.check(problems)
    with task.start(ctx=OnlineRLContext()):
        estimator = mw.advantage_estimator(cfg)
        fetcher = mw.problem_fetcher(cfg, problems)
        cfg.train.steps = fetcher.steps
        policy = LLMPolicy(cfg)
        buffer = mw.experience_buffer(cfg)
        if cfg.eval.path:
            task.use(mw.interaction_evaluator(cfg, policy, reward=scorer.fn))
        task.use(fetcher)
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg, scorer.fn))
        task.use(estimator)
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.OffPolicyLearner(cfg, policy, buffer))
        task.use(mw.CkptSaver(policy, cfg.out, cfg.checkpoint.every))
        task.use(mw.jsonl_logger())
        task.use(mw.online_logger(train_show_freq=1))
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    return task.ctx
