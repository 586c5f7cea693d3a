"""A small model learns to use a calculator: SFT shows it the form, and GRPO makes that reliable.

Takes key=value settings for the GRPO stage, such as seed=1.
"""

import random
import sys
from typing import Literal

from episode_report import report
from transformers.utils import get_json_schema

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards import numeric_reward

CONFIG = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rollout": {"prompts_per_step": 6, "samples_per_prompt": 6, "max_new_tokens": 56, "max_turns": 3},
    "train": {"steps": 8, "lr": 1e-5},
    "eval": {"max_problems": 48, "samples_per_prompt": 1},
}
WARM_START = ["algorithm.name=sft", "train.steps=4", "train.lr=1e-4", "train.rows_per_batch=4"]
WORDS = {"+": "plus", "*": "times"}


def calculate(a: int, op: Literal["+", "*"], b: int) -> int:
    """Adds or multiplies.

    Args:
        a: A number.
        op: The operation.
        b: Another number.
    """
    return a + b if op == "+" else a * b


def make_problems(count, seed):
    """Make sums and products that are too large for the model to work out by itself."""
    rng = random.Random(seed)
    calls = [{"a": rng.randint(101, 999), "op": rng.choice("+*"), "b": rng.randint(11, 99)} for _ in range(count)]
    return [
        {"prompt": f"What is {call['a']} {WORDS[call['op']]} {call['b']}?", "answer": calculate(**call), "call": call}
        for call in calls
    ]


def worked_example(row):
    call = {"type": "function", "function": {"name": "calculate", "arguments": row["call"]}}
    messages = [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": str(row["answer"])},
        {"role": "assistant", "content": f"It is {row['answer']}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculate)]}


def warm_start(cfg):
    """Train on worked examples with SFT, and return the folder of that model."""
    cfg = load_config(cfg, WARM_START)
    policy = LLMPolicy(cfg)
    examples = [worked_example(row) for row in make_problems(64, seed=1)]
    with task.start(ctx=OfflineRLContext()):
        task.use(mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg, examples)))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    folder = f"{cfg.out}/warm_start"
    policy.save_model(folder)
    return folder


def main(cfg):
    mw.ding_init(cfg)
    cfg.model.path = warm_start(cfg)
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, make_problems(200, seed=2), tools=[calculate]))
        task.use(mw.problem_fetcher(cfg, make_problems(2000, seed=3)))
        task.use(mw.rollout_collector(cfg, policy, tools=[calculate]))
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
