"""ding_llm's side of a race, at its default settings and with the loggers of `ding-llm train`."""

import itertools

from accounts import Accounts
from turns import Turns

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.model import families
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate

turns = Turns()
job = turns.job
settings = {"model.path": job["model"], "model.device": job["device"], "data.shuffle": False, "seed": job["seed"]}
settings |= {"train.lr": job["lr"], "out": str(turns.folder / "run")}
if job.get("plain"):  # Not `model.fast_path=false`, which would also give up the chunked head.
    families.SHARING_TYPES = frozenset()


def sample() -> None:
    policy = LLMPolicy(settings | {"rollout.engine": "torch"})
    seeds = itertools.count()
    stop_ids = frozenset(job["stop_ids"])
    for prompts in job["prompt_ids"]:
        group = [prompt for prompt in prompts for _ in range(job["samples"])]
        requests = [Request(prompt, job["new_tokens"], 1.0, next(seeds), stop_ids) for prompt in group]
        turns.tokens = sum(len(reply.tokens) for reply in generate(policy.engine, requests))
        turns.end_step()


def train(own: dict, ctx: object, chain) -> None:
    cfg = mw.ding_init(load_config(settings | own))
    policy = LLMPolicy(cfg)
    accounts = Accounts(policy, turns)
    with task.start(ctx=ctx):
        for step in chain(cfg, policy):
            task.use(step)
        task.use(mw.jsonl_logger())
        task.use(lambda ctx: turns.end_step(policy.model, **accounts.close(ctx)))
        task.run(max_step=job["steps"])


def online(cfg, policy) -> list:
    buffer = mw.experience_buffer(cfg)
    return [
        mw.problem_fetcher(cfg, job["rows"]),
        mw.rollout_collector(cfg, policy),
        mw.reward_mapper(cfg, turns.reward),
        mw.advantage_estimator(cfg),
        mw.data_pusher(cfg, buffer),
        mw.offpolicy_data_fetcher(cfg, buffer),
        mw.trainer(cfg, policy),
        mw.online_logger(train_show_freq=1),
    ]


def offline(cfg, policy) -> list:
    fetcher = mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg, job["rows"]))
    return [fetcher, mw.trainer(cfg, policy), mw.offline_logger(train_show_freq=1)]


if job["kind"] == "sampling":
    sample()
elif job["kind"] == "grpo":
    sizes = {"prompts_per_step": job["per_step"], "samples_per_prompt": job["samples"]}
    train(
        {"rollout": sizes | {"max_new_tokens": job["new_tokens"], "engine": job["engine"]}}, OnlineRLContext(), online
    )
else:
    train({"algorithm.name": job["kind"], "train.rows_per_batch": job["per_step"]}, OfflineRLContext(), offline)
