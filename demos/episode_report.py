"""The report that the demos of episodes and reward models end with."""

import json
from pathlib import Path


def report(cfg, ctx, shown: int = 3) -> None:
    """Print the held-out return before and after, and what the model now says."""
    lines = Path(cfg.out, "evals.jsonl").expanduser().read_text().splitlines()
    key = f"mean@{cfg.eval.samples_per_prompt or 1}"
    print("\nHeld-out return   sampled   95% interval     greedy")
    for label, each in (("before", json.loads(lines[0])), ("after", json.loads(lines[-1]))):
        interval = f"{each[key + '_low']:.3f} to {each[key + '_high']:.3f}"
        print(f"  {label:<16}{each[key]:<10.3f}{interval:<17}{each['greedy_reward']:.3f}")
    episodes = [each for each in ctx.eval_output["sampled"] if each.scored and not each.continued]
    for episode in episodes[:: cfg.eval.samples_per_prompt or 1][:shown]:
        print(f"\nReturn {episode.reward:.2f}")
        for message in episode.messages or []:
            calls = [each["function"] for each in message.get("tool_calls", [])]
            print(f"  {message['role']:<11}{calls or message['content']!r}")
        if not episode.messages:
            print(f"  {episode.prompt + episode.completion!r}")
