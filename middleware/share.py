"""What came of some of a step's problems, and the figures of it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows

from .rewards import reward_metrics


@dataclass
class Share:
    rollouts: list[Experience]
    trajectories: list[Experience]
    metrics: dict[str, Any]

    @classmethod
    def joined(cls, shares: Sequence["Share"], side_by_side: bool) -> "Share":
        """Figures of the rollouts are computed afresh. Of the others, counts add up and the rest are means."""
        rollouts, series = [each for share in shares for each in share.rollouts], defaultdict(list)
        for share in shares:
            for name, value in share.metrics.items():
                series[name].append((value, len(share.rollouts) or 1))
        metrics = {name: _merged([each for each in values if each[0] is not None]) for name, values in series.items()}
        seconds = [each for each, _ in series.get("rollout_time", [])]
        metrics |= rollout_metrics(rollouts, max(seconds, default=0) if side_by_side else sum(seconds))
        if "unscored" in metrics:
            metrics |= reward_metrics(rollouts)
        return cls(rollouts, [each for share in shares for each in share.trajectories], metrics)


def _merged(weighted: Sequence[tuple[Any, int]]) -> Any:
    values = [value for value, _ in weighted]
    if len(values) < 2 or not all(isinstance(each, int | float) for each in values):
        return values[-1] if values else None
    return sum(values) if all(type(each) is int for each in values) else fmean(values, [n for _, n in weighted])


def episode_ends(experiences: Sequence[Experience]) -> list[int]:
    return [at for at, each in enumerate(experiences) if not each.continued]


def replies(experiences: Sequence[Experience]) -> int:
    return sum(len(each.turns) or bool(len(each.tokens)) for each in experiences)


def rollout_metrics(experiences: Sequence[Experience], seconds: float) -> dict[str, float]:
    if not experiences:
        return {}
    episodes = last_rows(experiences)
    tokens = sum(int(each.action_mask.sum()) for each in experiences)
    surprise = -sum(float(each.logprobs.sum()) for each in experiences if each.logprobs is not None)
    metrics = {
        "samples": len(episodes),
        "sampled_tokens": tokens,
        "mean_completion_tokens": tokens / len(episodes),
        "sampled_entropy": surprise / max(tokens, 1),
        "truncated": sum(each.truncated for each in episodes),
        "rollout_time": seconds,
    }
    if not (played := [each for each in episodes if each.messages is not None]):
        return metrics
    turns, ends = [turn for each in experiences for turn in each.turns], Counter(each.finish_reason for each in played)
    tools = [each.info for each in played if "tool_calls" in each.info]
    return (
        metrics
        | {f"episodes/{end}": ends[end] for end in ("stop", "truncated", "max_turns", "length", "timeout", "error")}
        | {name: sum(each[name] for each in tools) for name in ("tool_calls", "tool_errors") if tools}
        | {
            "mean_turns": len(turns) / len(played),
            "cut_replies": sum(turn["finish_reason"] == "length" for turn in turns),
            "rewritten_histories": len(experiences) - len(episodes),
        }
    )
