"""Collects episodes with slow steps, concurrently and in lockstep, and counts the tokens that the model reads."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from statistics import median

import numpy as np

from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.envs import RunningTotal
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, Workflows, generate


class Slow(RunningTotal):
    """Each step sleeps for 0 to 2 s. The seed decides how long, so both ways of collecting meet the same delays."""

    def reset(self, *, seed=None, options=None):
        self._delays = np.random.default_rng([seed, 1])
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(self._delays.uniform(0, 2))
        return super().step(action)


def problems(count):
    return [Problem("", row={"seed": seed}, index=seed, draw=seed) for seed in range(count)]


@cache
def workflows(policy, turns):
    """One for all rounds, as in a run."""
    return Workflows(policy.cfg, lambda: Slow(turns))


def concurrent(policy, count, turns):
    rows = policy.rollout(problems(count), 1, workflows=workflows(policy, turns))
    assert [len(row.turns) for row in rows] == [turns] * count
    return rows


def lockstep(policy, count, turns):
    """As a vector environment does it: all reply, then all step at once. It has the same engine and the same cache."""
    envs = [Slow(turns) for _ in range(count)]
    tokenizer, engine = policy.tokenizer, policy.engine
    stop = tokenizer.eos_token_id
    limit = policy.cfg.rollout.max_new_tokens

    def asking(*messages):
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)

    contexts = [
        tokenizer.encode(asking({"role": "user", "content": env.reset(seed=index)[0]}))
        for index, env in enumerate(envs)
    ]
    with ThreadPoolExecutor(count) as pool:
        for turn in range(turns):
            requests = [
                Request(ids, limit, 1.0, turn * count + index, frozenset([stop]), -1 - index)
                for index, ids in enumerate(contexts)
            ]
            replies = [completion.tokens for completion in generate(engine, requests)]
            results = pool.map(Slow.step, envs, tokenizer.batch_decode(replies, skip_special_tokens=True))
            for ids, reply, (observation, *_) in zip(contexts, replies, results, strict=True):
                text = asking({"role": "assistant", "content": "@"}, {"role": "user", "content": observation})
                ids += reply[: -1 if reply[-1] == stop else None] + tokenizer.encode(text.partition("@")[2])
    engine.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4, help="limit on a reply")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    policy = LLMPolicy(load_config({"model.path": args.model, "rollout.max_new_tokens": args.tokens}))
    read = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))

    (row,) = concurrent(policy, 1, args.turns)
    afresh = sum(turn["end"] - 1 for turn in row.turns)
    print(f"One episode of {args.turns} turns has {len(row.tokens)} tokens, of which the last predicts nothing.")
    print(f"The model read {sum(read)}. Without the cache across turns it would read {afresh}.\n")

    seconds, tokens = {lockstep: [], concurrent: []}, {}
    for _ in range(args.repeats):
        for collect, times in seconds.items():
            read.clear()
            began = time.perf_counter()
            collect(policy, args.episodes, args.turns)
            times.append(time.perf_counter() - began)
            tokens[collect] = sum(read), len(read)
    for collect, times in seconds.items():
        print(
            f"{collect.__name__:<11}{median(times):6.1f} s ({min(times):.1f}-{max(times):.1f}), "
            f"{tokens[collect][0]} tokens in {tokens[collect][1]} passes"
        )
    print(f"Concurrent collection is {median(seconds[lockstep]) / median(seconds[concurrent]):.2f}x as fast.")


if __name__ == "__main__":
    main()
