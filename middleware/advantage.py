"""Middleware that turns rewards into advantages, and says so when there is nothing to learn from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ding_llm._core.log import Reminder
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import last_rows, split_episodes
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OnlineRLContext, Role
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.policies.advantages.rows import estimate
from ding_llm.policies.presets import build_advantage

_REWARD_INPUTS = {"reward", "reward_parts", "token_level_rewards", "token_level_scores"}


class advantage_estimator(Middleware):
    """Sets the advantages of `ctx.trajectories`, from which unscored ones leave.

    `advantage_fn(experiences) -> (experiences, metrics)` is by default the preset's. If that one works on padded
    batches, the policy calls it, and this only sorts out the unscored.
    """

    roles = (Role.COLLECTOR,)
    writes = ("trajectories.advantages",)

    def __init__(self, cfg: ConfigLike, advantage_fn: Callable[..., Any] | None = None) -> None:
        if isinstance(advantage_fn, TokenAdvantageFn):
            raise InputError(
                f"{type(advantage_fn).__name__} works on padded batches. Pass it to LLMPolicy(advantage_fn=)."
            )
        self._cfg = load_config(cfg)
        self._fn: Any = build_advantage(self._cfg) if advantage_fn is None else advantage_fn
        if self._fn is None:
            raise InputError(f"{self._cfg.algorithm.name} trains offline, without advantages. For rollouts, use raft.")
        self._runs_in_policy = isinstance(self._fn, TokenAdvantageFn)
        self._inputs = self._fn.inputs if isinstance(self._fn, TokenAdvantageFn) else set()
        self._needs_rewards = not self._runs_in_policy or bool(self._inputs & _REWARD_INPUTS)
        self.reads = ("trajectories", "trajectories.reward") if self._needs_rewards else ("trajectories",)
        self._reminder = Reminder()

    def __call__(self, ctx: OnlineRLContext) -> None:
        collected = ctx.trajectories or []
        scored = [row for rows in split_episodes(collected) if rows[-1].scored for row in rows]
        if not collected or not self._needs_rewards:
            if "unscored" in ctx.info_for_logging:  # A reward was used all the same, and has said that these leave.
                ctx.trajectories = scored
            return
        metrics: dict[str, float] = {}
        if self._runs_in_policy:
            kept = scored
            groups_with_signal = sum(_rewards_vary(group) for group in group_experiences(scored))
            compares_across_groups = "group" not in self._inputs
            has_signal = groups_with_signal > 0 or (compares_across_groups and _rewards_vary(scored))
        else:
            kept, metrics = estimate(self._fn, collected)
            groups_with_signal = len({row.group for row in kept if np.any(row.advantages)})
            has_signal = groups_with_signal > 0
        ctx.trajectories = kept
        share = groups_with_signal / len(group_experiences(collected))
        ctx.info_for_logging |= {**metrics, "groups_with_signal": share}
        if not has_signal:
            self._reminder.warn(
                "Step %d has no learning signal: %s", ctx.total_step + 1, self._why_no_signal(last_rows(collected))
            )

    def _why_no_signal(self, replies: list[Experience]) -> str:
        scored = [reply for reply in replies if reply.scored]
        if not scored and self._cfg.rollout.on_truncation != "drop":
            return "no reply has a score. Check what the reward returns."
        cause = _why_no_advantages(scored)
        truncated = [reply for reply in replies if reply.truncated]
        if len(truncated) < len(replies) / 4:
            return cause
        if any(reply.turns for reply in replies):
            reasons = ", ".join(sorted({reply.finish_reason for reply in truncated}))
            return f"{cause} {len(truncated)} of {len(replies)} episodes were truncated ({reasons})."
        return (
            f"{cause} {len(truncated)} of {len(replies)} replies were truncated before they ended: "
            f"raise rollout.max_new_tokens (now {self._cfg.rollout.max_new_tokens}) if the context has room."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"advantage_fn": self._fn.state_dict()} if hasattr(self._fn, "state_dict") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "advantage_fn" in state:
            self._fn.load_state_dict(state["advantage_fn"])


def _rewards_vary(rows: list[Experience]) -> bool:
    """Whether the episodes' rewards differ from each other, or from their greedy baselines."""
    rows = last_rows(rows)
    baselines = {row.extras.get("reward_baselines", row.reward) for row in rows}
    return len({row.reward for row in rows} | baselines) > 1


def _why_no_advantages(scored: list[Experience]) -> str:
    if not scored:
        return "no reply has a score."
    groups = group_experiences(scored)
    if all(len(group) == 1 for group in groups):
        return "each prompt has only one scored reply to compare. Raise rollout.samples_per_prompt."
    if any(len({reply.reward for reply in group}) > 1 for group in groups):
        return "rewards differ, but the advantage function dropped or zeroed every reply. Check its arguments."
    rewards = {reply.reward for reply in scored}
    value = f" ({rewards.pop():g})" if len(rewards) == 1 else ""
    return (
        f"all replies to each prompt got equal rewards{value}, so none is better than another. Try more samples per "
        "prompt, problems that the model sometimes solves and sometimes not, or a reward with partial credit."
    )
