"""DPO teaches a small model to answer at once rather than talk. Takes key=value settings."""

import sys

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.demo import SETTINGS, make_problems, report
from ding_llm.framework import OfflineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = SETTINGS | {"algorithm.name": "dpo", "train": {"steps": 24, "lr": 1e-5, "rows_per_batch": 8}}


def make_pairs(policy, rows):
    """Make pairs that prefer a short sentence with the result to the way the model begins when it only talks.

    The rejected reply is only a beginning. Otherwise DPO could win the pair in the reply's tail, and never change
    how the model starts.
    """
    problems = [Problem(row["prompt"], row["answer"]) for row in rows]
    pairs = []
    for reply in policy.rollout(problems, 1, max_new_tokens=4):
        if reply.completion[:1].isalpha():
            prompt = reply.problem.prompt
            expression = prompt.removeprefix("What is ").partition("?")[0]
            chosen = f"{expression} equals {reply.problem.answer}."
            pairs.append({"prompt": prompt, "chosen": chosen, "rejected": reply.completion})
    return pairs


def main(cfg):
    mw.ding_init(cfg)
    problems, held_out = make_problems()
    policy = LLMPolicy(cfg)
    with task.start(ctx=OfflineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out))
        task.use(mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg, make_pairs(policy, problems[:320]))))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx, "dpo_loss", "accuracy_mean")


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
