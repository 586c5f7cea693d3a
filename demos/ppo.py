"""PPO with a critic teaches a small model arithmetic. Takes key=value settings, such as seed=1."""

import sys

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.demo import SETTINGS, make_problems, report
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = SETTINGS | {
    "algorithm": {"name": "ppo", "advantage_args": {"lam": 0.95}},
    "rollout.prompts_per_step": 12,
    "rollout.samples_per_prompt": 4,
    "train": {"steps": 12, "lr": 1e-5, "minibatches": 2},
}


def main(cfg):
    mw.ding_init(cfg)
    problems, held_out = make_problems()
    policy = LLMPolicy(cfg)  # Holds the critic, and computes GAE from its values.
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out))
        task.use(mw.problem_fetcher(cfg, problems))
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.multistep_trainer(policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx, "vf_loss", "critic/value_mean", "critic/explained_variance")


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
