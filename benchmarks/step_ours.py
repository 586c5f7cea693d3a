"""ding_llm's side of the step benchmark, at its default settings."""

from turns import Turns

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

turns = Turns()
job = turns.job
cfg = load_config(
    {
        "model": {"path": job["model"], "device": "cpu"},
        "data": {"shuffle": False},
        "rollout": {
            "prompts_per_step": job["prompts_per_step"],
            "samples_per_prompt": job["samples"],
            "max_new_tokens": job["new_tokens"],
        },
        "train": {"lr": job["lr"]},
    }
)
policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
with task.start(ctx=OnlineRLContext()):
    task.use(mw.problem_fetcher(cfg, [{"prompt": prompt} for prompt in job["prompts"]]))
    task.use(mw.rollout_collector(cfg, policy))
    task.use(mw.reward_mapper(cfg, turns.reward))
    task.use(mw.advantage_estimator(cfg))
    task.use(mw.data_pusher(cfg, buffer))
    task.use(mw.offpolicy_data_fetcher(cfg, buffer))
    task.use(mw.trainer(cfg, policy))
    task.use(lambda ctx: turns.end_step())
    task.run(max_step=job["steps"])
