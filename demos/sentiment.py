"""distilgpt2 learns to write kind film reviews, rewarded by a sentiment classifier. Takes key=value settings."""

import itertools
import random
import sys

from episode_report import report

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

JUDGE = {"path": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "POSITIVE"}
CONFIG = {
    "model.path": "distilbert/distilgpt2",
    "reward": [{"name": "reward_model", "args": JUDGE}],
    "algorithm.kl_coef": 0.05,  # Without it, the text drifts toward whatever the classifier likes best.
    "rollout": {"prompts_per_step": 8, "samples_per_prompt": 8, "max_new_tokens": 16},
    "train": {"steps": 20, "lr": 3e-5},
    "eval.samples_per_prompt": 2,
}
LEADS = ("", "Honestly, ", "I thought ", "In the end, ", "To be fair, ", "My friend said ", "Overall, ", "For me, ")
PARTS = ("film", "plot", "acting", "ending", "script", "music", "cast", "sequel", "dialogue", "first half")
VERBS = ("was", "is", "felt", "seemed")


def make_prompts(held_out=64):
    texts = [
        f"{lead}{'the' if lead else 'The'} {part} {verb}" for lead, part, verb in itertools.product(LEADS, PARTS, VERBS)
    ]
    random.Random(0).shuffle(texts)
    rows = [{"prompt": text} for text in texts]
    return rows[held_out:], rows[:held_out]


def main(cfg):
    mw.ding_init(cfg)
    prompts, held_out = make_prompts()
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out))
        task.use(mw.problem_fetcher(cfg, prompts))
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg))  # Or RewardModel(path, label), from ding_llm.rewards.
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    report(cfg, task.ctx, shown=6)


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
