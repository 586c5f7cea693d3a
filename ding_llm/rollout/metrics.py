"""The figures that are logged of a step's replies and episodes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows

from .agents.session import COUNTS

_FINISH_REASONS = ("stop", "truncated", "max_turns", "length", "timeout", "error")


def episode_ends(experiences: Sequence[Experience]) -> list[int]:
    """The index of each episode's last row."""
    return [index for index, row in enumerate(experiences) if not row.continued]


def count_replies(experiences: Sequence[Experience]) -> int:
    """How often the model replied: once in each turn of an episode, and once in any other row that has tokens."""
    count = 0
    for row in experiences:
        if row.turns:
            count += len(row.turns)
        elif len(row.tokens):
            count += 1
    return count


def longest_reply(row: Experience) -> int:
    """The tokens of the row's longest reply, as `rollout.max_new_tokens` counts them: the sampled and the forced."""
    if not row.turns:
        return int(row.action_mask.sum() + row.info.get("forced_tokens", 0))
    masks = np.split(row.action_mask, [turn["end"] for turn in row.turns[:-1]])
    return max(int(mask.sum() + turn.get("forced_tokens", 0)) for mask, turn in zip(masks, row.turns, strict=True))


def rollout_metrics(experiences: Sequence[Experience], seconds: float) -> dict[str, float]:
    """Counts and lengths of what was sampled in `seconds`."""
    if not experiences:
        return {}
    episodes = last_rows(experiences)
    tokens = sum(int(row.action_mask.sum()) for row in experiences)
    logprob = sum(float(row.logprobs.sum()) for row in experiences if row.logprobs is not None)
    metrics = {
        "samples": len(episodes),
        "sampled_tokens": tokens,
        "mean_completion_tokens": tokens / len(episodes),
        "sampled_entropy": -logprob / max(tokens, 1),
        "truncated": sum(episode.truncated for episode in episodes),
        "rollout_time": seconds,
    }
    if forced := sum(row.info.get("forced_tokens", 0) for row in experiences):
        metrics["forced_tokens"] = forced
    return metrics | _conversation_metrics(experiences, episodes)


def _conversation_metrics(rows: Sequence[Experience], episodes: Sequence[Experience]) -> dict[str, float]:
    """Turns, tool calls and endings. Single replies have none of these."""
    conversations = [episode for episode in episodes if episode.messages is not None]
    if not conversations:
        return {}
    reasons = Counter(episode.finish_reason for episode in conversations)
    metrics: dict[str, float] = {f"episodes/{reason}": reasons[reason] for reason in _FINISH_REASONS}
    with_tools = [episode for episode in conversations if "tool_calls" in episode.info]
    if with_tools:
        for name in ("tool_calls", "tool_errors"):
            metrics[name] = sum(episode.info[name] for episode in with_tools)
    of_agents = [episode.info["agent_calls"] for episode in conversations if "agent_calls" in episode.info]
    if of_agents:
        metrics |= {f"agent/{name}": sum(counts[name] for counts in of_agents) for name in COUNTS}
    turns = [turn for row in rows for turn in row.turns]
    metrics["mean_turns"] = len(turns) / len(conversations)
    metrics["cut_replies"] = sum(turn["finish_reason"] == "length" for turn in turns)
    metrics["rewritten_histories"] = len(rows) - len(episodes)
    return metrics


def reward_metrics(experiences: Sequence[Experience]) -> dict[str, Any]:
    """The mean and spread of the episodes' rewards, the mean of each part, and how many episodes have no score."""
    episodes = last_rows(experiences)
    scored = [episode for episode in episodes if episode.scored]
    rewards = [episode.reward or 0.0 for episode in scored]
    metrics = {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "unscored": len(episodes) - len(scored),
    }
    if any("raw_reward" in episode.info for episode in scored):
        metrics["raw_reward"] = fmean(episode.raw_reward or 0.0 for episode in scored)
    failed = sum("reward_error" in episode.info for episode in episodes)
    if failed:
        metrics["failed_rewards"] = failed
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in episode.info.get("reward_parts", {}).items():
            if value is not None:
                parts[f"rewards/{name}/mean"].append(value)
    return metrics | {name: fmean(values) for name, values in parts.items()}
