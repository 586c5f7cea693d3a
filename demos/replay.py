"""Priority replay gets two updates out of each step's samples. Takes key=value settings."""

import sys

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.demo import SETTINGS, make_problems, report
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = SETTINGS | {
    "buffer": {
        "replay": {"enable": True, "priority_fn": "decay_limit_randomization", "priority_fn_args": {"decay": 3}},
        "operators": [{"name": "reward_std_filter"}],  # A group without signal is not worth keeping.
        "max_staleness": 6,
    },
    "train": {"steps": 10, "lr": 1e-5, "batches_per_step": 2},
}


def main(cfg):
    mw.ding_init(cfg)
    problems, held_out = make_problems()
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out))
        task.use(mw.problem_fetcher(cfg, problems))
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg))
        task.use(mw.experience_operators(cfg))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.OffPolicyLearner(cfg, policy, buffer))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    print(f"{task.ctx.train_iter} updates from {task.ctx.env_step} samples. The buffer's counts: {buffer.statistics()}")
    report(cfg, task.ctx)


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
