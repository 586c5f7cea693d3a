"""SFT teaches a small model GSM8K's way of writing a solution. Takes key=value settings, such as data.path=FILE."""

import json
import sys
from pathlib import Path

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.framework import OfflineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.runs import Run

CONFIG = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "algorithm.name": "sft",
    "train": {"steps": 20, "lr": 1e-4, "rows_per_batch": 4, "schedule": "linear", "warmup_steps": 2},
    "eval.max_problems": 16,
    "rollout.max_new_tokens": 120,
}


def gsm8k_rows(path):
    """Read GSM8K's training rows from the path, from a local copy, or else from the Hub."""
    local_copy = Path(__file__).resolve().parent / "../../shared/data/gsm8k/train.jsonl"
    if path or local_copy.exists():
        return [json.loads(line) for line in Path(path or local_copy).read_text(encoding="utf-8").split("\n") if line]
    from datasets import load_dataset

    try:
        return list(load_dataset("openai/gsm8k", "main", split="train"))
    except Exception as error:
        sys.exit(f"Cannot load openai/gsm8k from the Hub ({type(error).__name__}). Set data.path to its train.jsonl.")


def main(cfg):
    mw.ding_init(cfg)
    rows = gsm8k_rows(cfg.data.path)
    held_out, examples = rows[: cfg.eval.max_problems], rows[cfg.eval.max_problems :]
    policy = LLMPolicy(cfg)
    with task.start(ctx=OfflineRLContext()):
        task.use(mw.offline_evaluator(cfg, policy, held_out))
        task.use(mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg, examples)))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    before, *_, after = Run(cfg.out).evals
    print(f"\nHeld-out loss per token: {before['loss']:.3f} before, {after['loss']:.3f} after")
    for reply in policy.rollout([Problem(row["question"]) for row in held_out[:2]], 1, temperature=0):
        print(f"\n{reply.problem.prompt}\n{reply.completion!r}")


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
