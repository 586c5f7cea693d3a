"""GRPO teaches a small model arithmetic in a few minutes on a CPU. Takes key=value settings, such as seed=1."""

import sys

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.demo import CONFIG, make_problems, report
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards import numeric_reward


def main(cfg, loss=None):
    mw.ding_init(cfg)
    problems, held_out = make_problems()
    policy = LLMPolicy(cfg, loss)
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out, reward=numeric_reward))
        task.use(mw.problem_fetcher(cfg, problems))
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg, numeric_reward))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx)


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
