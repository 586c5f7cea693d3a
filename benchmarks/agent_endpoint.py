"""Plays the same episodes as a workflow and through the endpoint, and then an agent with ten times the turns."""

import argparse
import random
import time
import tracemalloc
from statistics import median

from aiohttp import ClientSession, ClientTimeout
from openai import AsyncOpenAI

from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Workflows


def questions(problem):
    rng = random.Random(problem.index)
    for _ in range(problem.row["turns"]):
        yield {"role": "user", "content": f"Add {rng.randint(10, 999)} to the total. What is it now?"}


async def workflow(episode):
    for question in questions(episode.problem):
        episode.messages.append(question)
        await episode.reply()
    return 0


async def plain_agent(run):
    """Its client costs little, so it shows what the endpoint does."""
    async with ClientSession(headers={"Authorization": f"Bearer {run.api_key}"}, timeout=ClientTimeout()) as client:
        messages = []
        for question in questions(run.problem):
            messages.append(question)
            async with client.post(f"{run.base_url}/chat/completions", json={"messages": messages}) as response:
                messages.append((await response.json())["choices"][0]["message"])
    return 0


async def openai_agent(run):
    async with AsyncOpenAI(base_url=run.base_url, api_key=run.api_key) as client:
        messages = []
        for question in questions(run.problem):
            messages.append(question)
            response = await client.chat.completions.create(model=run.model, messages=messages)
            messages.append({"role": "assistant", "content": response.choices[0].message.content})
    return 0


class Player:
    def __init__(self, policy):
        self._policy = policy
        self._ways = {
            "workflow": Workflows(policy.cfg, workflow=workflow),
            "aiohttp": Workflows(policy.cfg, agent=plain_agent),
            "openai": Workflows(policy.cfg, agent=openai_agent),
        }
        self.read = []
        """The tokens of each pass through the model, in the latest `play`."""
        policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: self.read.append(ids[0].numel()))

    def play(self, way, episodes, turns):
        """The rows and the seconds. Replies are greedy, so that both ways play the same episodes."""
        problems = [Problem("", row={"turns": turns}, index=index, draw=index) for index in range(episodes)]
        self.read.clear()
        began = time.perf_counter()
        rows = self._policy.rollout(problems, 1, 0.0, workflows=self._ways[way])
        seconds = time.perf_counter() - began
        assert [len(row.turns) for row in rows] == [turns] * episodes
        return rows, seconds


def distinct_tokens(rows):
    """Those that the model has to read: each of the rows' prefix tree, but for the last of a row."""
    return len(PrefixTree([row.tokens[:-1] for row in rows]))


def compare(player, args):
    seconds, rows, read = {"workflow": [], "aiohttp": [], "openai": []}, {}, {}
    for _ in range(args.repeats):
        for way, times in seconds.items():
            rows[way], taken = player.play(way, args.episodes, args.turns)
            times.append(taken)
            read[way] = list(player.read)
    for way, times in seconds.items():
        pairs = zip(rows[way], rows["workflow"], strict=True)
        same = sum(row.tokens.tolist() == other.tokens.tolist() for row, other in pairs)
        cost = median(times) / median(seconds["workflow"]) - 1
        print(
            f"{way:<9}{median(times):6.1f} s ({min(times):.1f}-{max(times):.1f}) {cost:+6.1%}, {same} episodes as the "
            f"workflow's, read {sum(read[way])} of {distinct_tokens(rows[way])} distinct tokens "
            f"in {len(read[way])} passes"
        )


def scale(player, args):
    results = []
    for turns in args.turns, 10 * args.turns:
        rows, seconds = player.play("openai", args.long_episodes, turns)
        tracemalloc.start()
        player.play("openai", args.long_episodes, turns)
        peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        tokens = distinct_tokens(rows)
        pairs = int(PrefixTree([row.tokens[:-1] for row in rows]).positions.sum()) + tokens
        results.append((seconds, peak_mb, tokens, pairs))
        print(
            f"{turns:>3} turns: {seconds:5.1f} s, {peak_mb:5.1f} MB of Python objects and arrays, "
            f"read {sum(player.read)} of {tokens} distinct tokens, which attend to {pairs}"
        )
    time_ratio, memory_ratio, token_ratio, pair_ratio = (long / short for short, long in zip(*results, strict=True))
    print(
        f"Time grew {time_ratio:.1f} times and that memory {memory_ratio:.1f} times, for {token_ratio:.1f} times the "
        f"tokens in the KV cache and {pair_ratio:.0f} times the attention."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--long-episodes", type=int, default=2, help="episodes in the runs with ten times the turns")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8, help="limit on a reply")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    limits = {"max_new_tokens": args.tokens, "max_turns": 10 * args.turns, "max_concurrent_episodes": args.episodes}
    player = Player(LLMPolicy(load_config({"model.path": args.model, "rollout": limits})))
    player.play("openai", 1, 1)  # Starts the engine and the endpoint.
    compare(player, args)
    scale(player, args)


if __name__ == "__main__":
    main()
