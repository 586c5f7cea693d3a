"""CHORD mixes an expert's answers into GRPO, with a weight that fades. Takes key=value settings."""

import sys

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.demo import SETTINGS, make_problems, report
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = SETTINGS | {
    "algorithm": {
        "name": "mix_chord",
        "loss_args": {"mu_peak": 0.9, "mu_valley": 0.05, "mu_decay_steps": 12},
        "expert_data_ratio": 0.2,
    },
    "train": {"steps": 16, "lr": 1e-5},
}


def main(cfg):
    mw.ding_init(cfg)
    problems, held_out = make_problems()
    expert = [{"prompt": row["prompt"], "response": str(row["answer"])} for row in problems[:200]]
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out))
        task.use(mw.problem_fetcher(cfg, problems[200:]))
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.expert_mixer(cfg, expert))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx, "mu", "expert/sft_phi_loss")


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
