"""GRPO teaches a small model to guess a number from hints, in a gymnasium environment.

Takes key=value settings, such as seed=1.
"""

import sys

from episode_report import report

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "env": "ding_llm/GuessNumber-v0",
    "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 6},
    "train": {"steps": 24, "lr": 2e-5},
    "eval": {"seeds": 96, "samples_per_prompt": 2},
}


def main(cfg):
    mw.ding_init(cfg)
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy))  # On seeds that training never draws.
        task.use(mw.problem_fetcher(cfg))
        task.use(mw.rollout_collector(cfg, policy))  # Or env=YourEnv. The environment gives the rewards.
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
