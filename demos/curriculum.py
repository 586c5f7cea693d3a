"""The difficulty curriculum beside random selection, on sums from trivial to hopeless. Takes key=value settings."""

import random
import sys
from statistics import fmean

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.demo import SETTINGS
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.runs import Run

CONFIG = SETTINGS | {"train": {"steps": 12, "lr": 1e-5}}
SELECTORS = {"random": [], "difficulty_based": ["data.feature_keys=weak,strong"]}


def make_problems(count=1000):
    """Sums and products, with the pass rates of a weak and a strong model guessed from the number of digits."""
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        a, b = (rng.randrange(2, 10 ** rng.randint(1, 4)) for _ in range(2))
        sign, answer = rng.choice([("+", a + b), ("*", a * b)])
        strong = 0.7 ** (len(f"{a}{b}") - 2)
        rows.append(
            {
                "prompt": f"What is {a} {sign} {b}? Reply with the number only.",
                "answer": answer,
                "weak": strong**3 / 4,
                "strong": strong,
            }
        )
    return rows


def main(cfg):
    mw.ding_init(cfg)
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    fetcher = mw.problem_fetcher(cfg, make_problems())
    with task.start(ctx=OnlineRLContext()):
        task.use(fetcher)
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg))
        task.use(mw.selector_feedback(fetcher))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.jsonl_logger())
        task.use(mw.progress_bar())
        task.run(max_step=cfg.train.steps)
    return Run(cfg.out).metrics


if __name__ == "__main__":
    cfg = load_config(CONFIG, sys.argv[1:])
    runs = {
        name: main(load_config(cfg, [f"data.selector={name}", f"out={cfg.out}/{name}", *settings]))
        for name, settings in SELECTORS.items()
    }
    print("\nShare of groups with signal   all steps   second half")
    for name, steps in runs.items():
        shares = [step["groups_with_signal"] for step in steps]
        print(f"  {name:<28}{fmean(shares):<12.2f}{fmean(shares[len(shares) // 2 :]):.2f}")
