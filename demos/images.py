"""SmolVLM learns with GRPO to count the shapes in pictures that this script draws.

Takes key=value settings, such as seed=1.
"""

import random
import sys

from episode_report import report
from PIL import Image, ImageDraw

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import load_problems
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards import numeric_reward

SIDE = 256
CONFIG = {
    "model.path": "HuggingFaceTB/SmolVLM-256M-Instruct",
    # One small tile for each picture. By default it would be enlarged and cut into 17.
    "data.image_processor_kwargs": {"do_image_splitting": False, "max_image_size": {"longest_edge": SIDE}},
    "rollout": {"prompts_per_step": 12, "samples_per_prompt": 8, "max_new_tokens": 3},
    "train": {"steps": 40, "lr": 1e-5},
    "eval": {"max_problems": 96, "samples_per_prompt": 4},
}
# The reply is begun for the model, so that it has only the count to learn, and no format.
PROMPT = [{"role": "user", "content": "How many circles are there?"}, {"role": "assistant", "content": "There are"}]
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
GRID = 3


def draw(circles, rng):
    """Draw that many circles, each in a cell of its own."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    cell = SIDE // GRID
    for place in rng.sample(range(GRID * GRID), circles):
        size = rng.randint(cell // 2, cell * 3 // 4)
        left = place % GRID * cell + rng.randint(4, cell - size - 4)
        top = place // GRID * cell + rng.randint(4, cell - size - 4)
        ImageDraw.Draw(image).ellipse([left, top, left + size, top + size], fill=rng.choice(COLOURS))
    return image


def make_problems(count, seed):
    """Every answer from 1 to 6 is as frequent as the others, so guessing gets a sixth right."""
    rng = random.Random(seed)
    answers = [1 + index % 6 for index in range(count)]
    return [{"prompt": PROMPT, "image": draw(answer, rng), "answer": answer} for answer in answers]


def main(cfg):
    mw.ding_init(cfg)
    policy = LLMPolicy(cfg)
    buffer = mw.experience_buffer(cfg)
    held_out = make_problems(cfg.eval.max_problems, seed=1)
    blanked = [row | {"image": draw(0, random.Random())} for row in held_out]
    blank_before = accuracy(cfg, policy, blanked)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, held_out, reward=numeric_reward))
        task.use(mw.problem_fetcher(cfg, make_problems(cfg.train.steps * cfg.rollout.prompts_per_step, seed=2)))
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
    report(cfg, task.ctx, shown=0)
    blank_after = accuracy(cfg, policy, blanked)
    print(f"With blank pictures: {blank_before:.3f} before, {blank_after:.3f} after. Guessing gets {1 / 6:.3f}.")


def accuracy(cfg, policy, rows):
    """The share of right answers among sampled replies."""
    replies = policy.rollout(load_problems(cfg, rows), cfg.eval.samples_per_prompt)
    rewards = numeric_reward([reply.completion for reply in replies], [reply.problem.answer for reply in replies])
    return sum(rewards) / len(rewards)


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
