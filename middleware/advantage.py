"""Middleware that turns rewards into advantages, and says so when there is nothing to learn from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ding_llm._core.log import Reminder
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import last_rows
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.policies.advantages.rows import estimate
from ding_llm.policies.presets import build_advantage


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
        self._inputs = self._fn.inputs if isinstance(self._fn, TokenAdvantageFn) else None
        self._needs_rewards = self._inputs is None or bool(self._inputs & {"token_level_rewards", "reward"})
        self.reads = ("trajectories", "trajectories.reward") if self._needs_rewards else ("trajectories",)
        self._reminder = Reminder()

    def __call__(self, ctx: Any) -> None:
        collected = ctx.trajectories
        scored = [each for each in collected or [] if each.scored]
        if not collected or not self._needs_rewards:
            if "unscored" in ctx.info_for_logging:  # A reward was used all the same, and has said that these leave.
                ctx.trajectories = scored
            return
        if self._inputs is None:
            ctx.trajectories, metrics = estimate(self._fn, collected)
            informative = len({each.group for each in ctx.trajectories if np.any(each.advantages)})
            signal = bool(informative)
        else:
            ctx.trajectories, metrics = scored, {}
            informative = sum(_varied(group) for group in group_experiences(scored))
            signal = bool(informative) or ("group" not in self._inputs and _varied(scored))
        ctx.info_for_logging |= {**metrics, "groups_with_signal": informative / len(group_experiences(collected))}
        if not signal:
            self._reminder.warn(
                "Step %d has no learning signal: %s", ctx.total_step + 1, self._why_no_signal(last_rows(collected))
            )

    def _why_no_signal(self, collected: list[Experience]) -> str:
        scored = [each for each in collected if each.scored]
        groups = group_experiences(scored)
        if not scored:
            cause = "no reply has a score."
        elif all(len(group) == 1 for group in groups):
            cause = "each prompt has only one scored reply to compare. Raise rollout.samples_per_prompt."
        elif any(len({each.reward for each in group}) > 1 for group in groups):
            cause = "rewards differ, but the advantage function dropped or zeroed every reply. Check its arguments."
        else:
            values = {each.reward for each in scored}
            cause = (
                f"all replies to each prompt got equal rewards{f' ({values.pop():g})' if len(values) == 1 else ''}, "
                "so none is better than another. Try more samples per prompt, problems that the model sometimes "
                "solves and sometimes not, or a reward with partial credit."
            )
        if not scored and self._cfg.rollout.on_truncation != "drop":
            return f"{cause} Check what the reward returns."
        truncated = sum(each.truncated for each in collected)
        if 4 * truncated >= len(collected) and any(each.turns for each in collected):
            reasons = ", ".join(sorted({each.finish_reason for each in collected if each.truncated}))
            cause += f" {truncated} of {len(collected)} episodes were truncated ({reasons})."
        elif 4 * truncated >= len(collected):
            cause += (
                f" {truncated} of {len(collected)} replies were truncated before they ended: "
                f"raise rollout.max_new_tokens (now {self._cfg.rollout.max_new_tokens}) if the context has room."
            )
        return cause

    def state_dict(self) -> dict[str, Any]:
        return {"advantage_fn": self._fn.state_dict()} if hasattr(self._fn, "state_dict") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "advantage_fn" in state:
            self._fn.load_state_dict(state["advantage_fn"])


def _varied(experiences: list[Experience]) -> bool:
    baselines = {each.extras.get("reward_baselines", each.reward) for each in experiences}
    return len({each.reward for each in experiences} | baselines) > 1
