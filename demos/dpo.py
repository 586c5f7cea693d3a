"""DPO teaches a small model to prefer the bare, right number. Takes key=value settings."""

import random
import sys

from arithmetic_task import SETTINGS, make_problems, report

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OfflineRLContext, task
from ding_llm.policies import LLMPolicy

CONFIG = SETTINGS | {"algorithm.name": "dpo", "train": {"steps": 16, "lr": 1e-5, "rows_per_batch": 16}}


def make_pairs(problems):
    """The rejected reply is either wrong, or talks instead of answering."""
    rng, pairs = random.Random(0), []
    for each in problems:
        question = each["prompt"].removeprefix("What is ").partition("?")[0]
        faults = [str(each["answer"] + rng.randint(1, 9)), f"The answer to {question} is", f"To solve {question}, we"]
        pairs.append({"prompt": each["prompt"], "chosen": str(each["answer"]), "rejected": rng.choice(faults)})
    return pairs


def main(cfg):
    mw.ding_init(cfg)
    problems, held_out = make_problems()
    policy = LLMPolicy(cfg)
    with task.start(ctx=OfflineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out))
        task.use(mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg, make_pairs(problems))))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx, "dpo_loss", "accuracy_mean")


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
