"""Middleware that score replies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from ding_llm._core.log import Reminder, logger
from ding_llm._core.signals import interruptible
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import joined, last_rows, split_episodes
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role
from ding_llm.framework.middleware import load_members_state, members_state
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import overlong_buffer_tokens
from ding_llm.rewards.scorer import Reward, Scorer
from ding_llm.utils import calculate_reward_with_implicit_kl


class reward_mapper(Middleware):
    """Scores `ctx.trajectories` with a function in TRL's or verl's form, or a list of them; by default, `reward`.

    An episode keeps what its environment gave, and a reward that is named adds to that.
    It then takes off the overlong penalty and the implicit KL, if they are on. The latter needs `policy`.
    """

    roles = (Role.COLLECTOR,)
    per_group = True
    reads = ("trajectories",)
    writes = ("trajectories.reward",)

    def __init__(self, cfg: ConfigLike, reward: Reward | None = None, *, policy: LLMPolicy | None = None) -> None:
        self._cfg, self._policy = load_config(cfg), policy
        if self._cfg.algorithm.implicit_kl_coef and policy is None:
            raise InputError("algorithm.implicit_kl_coef needs the reference model. Pass policy= to reward_mapper.")
        if reward is not None and self._cfg.reward and reward != self._cfg.reward:
            logger.warning("%s scores with the reward that it was given, not the config's.", type(self).__name__)
        self._scorer = Scorer(self._cfg, reward)
        self._buffer_tokens = overlong_buffer_tokens(self._cfg)
        self._reminder = Reminder()

    def __call__(self, ctx: Any) -> None:
        if not ctx.trajectories:
            return
        logged = self._score(ctx.trajectories, ctx.train_iter)
        metrics = reward_metrics(ctx.trajectories)
        ctx.info_for_logging |= {f"rewards/{name}": value for name, value in logged.items()} | metrics
        if metrics["unscored"]:
            self._reminder.warn(
                "%d of %d replies have no score and are not trained on.",
                metrics["unscored"],
                len(last_rows(ctx.trajectories)),
            )

    def close(self) -> None:
        self._scorer.close()

    def state_dict(self) -> dict[str, Any]:
        return members_state(self._functions())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._functions(), state)

    def _functions(self) -> list[Any]:
        """The `state_dict` of a module is its weights, which scoring does not change."""
        return [each for each in self._scorer.functions if not isinstance(each, torch.nn.Module)]

    def _score(self, experiences: Sequence[Experience], train_iter: int) -> dict[str, float]:
        with interruptible():
            logged = self._scorer.score(experiences, train_iter)
        scored, settings = [each for each in experiences if each.scored], self._cfg.algorithm
        if not self._buffer_tokens and not settings.implicit_kl_coef:
            return logged
        if settings.implicit_kl_coef and self._policy:
            for each, reference in zip(scored, self._policy.reference_logprobs(scored), strict=True):
                each.extras["ref_logprob"] = reference  # Spares the learner the same pass.
        for rows in split_episodes(scored):
            whole, raw = joined(rows), rows[-1].reward or 0.0
            reward, mask = raw - settings.overlong_penalty * self._overlong_share(whole), whole.action_mask
            if settings.implicit_kl_coef:
                logprobs = {"old_logprobs": whole.per_token("logprobs"), "ref_logprobs": whole.extras["ref_logprob"]}
                row = {name: values[mask] for name, values in logprobs.items()} | {"reward": reward}
                reward = calculate_reward_with_implicit_kl(row, settings.implicit_kl_coef)
            for each in rows:
                each.reward, each.info["raw_reward"] = reward, raw
        return logged

    def _overlong_share(self, experience: Experience) -> float:
        """By the longest reply, as each has its own limit."""
        if not self._buffer_tokens:
            return 0.0
        replies = np.split(experience.action_mask, [turn["end"] for turn in experience.turns])
        spare = self._cfg.rollout.max_new_tokens - max(int(each.sum()) for each in replies)
        return min(max(1 - spare / self._buffer_tokens, 0.0), 1.0)


def reward_metrics(experiences: Sequence[Experience]) -> dict[str, Any]:
    episodes = last_rows(experiences)
    scored = [each for each in episodes if each.scored]
    rewards = [each.reward or 0.0 for each in scored]
    metrics = {
        "reward": fmean(rewards) if rewards else None,
        "reward_std": pstdev(rewards) if rewards else None,
        "unscored": len(episodes) - len(scored),
    }
    if any("raw_reward" in each.info for each in scored):
        metrics["raw_reward"] = fmean(each.raw_reward or 0.0 for each in scored)
    if failed := sum("reward_error" in each.info for each in episodes):
        metrics["failed_rewards"] = failed
    parts = defaultdict(list)
    for each in episodes:
        for name, value in each.info["reward_parts"].items() if "reward_parts" in each.info else ():
            if value is not None:
                parts[f"rewards/{name}/mean"].append(value)
    return metrics | {name: fmean(values) for name, values in parts.items()}


def _summed_parts(experience: Experience) -> set[str]:
    """The parts of a weighted sum that gave a number. Rewards that are made of different ones cannot be compared."""
    return {name for name, value in experience.info.get("reward_parts", {}).items() if value is not None}


class greedy_baseline(reward_mapper):
    """For ReMax: scores one greedy reply to each problem, and gives that to the group as `reward_baselines`."""

    reads = ("trajectories", "trajectories.reward")  # type: ignore[assignment]
    writes = ("trajectories.reward_baselines",)

    def __init__(self, cfg: ConfigLike, policy: LLMPolicy, reward: Reward | None = None) -> None:
        super().__init__(cfg, reward, policy=policy)

    def __call__(self, ctx: Any) -> None:
        groups = group_experiences(ctx.trajectories or [])
        if not groups or self._policy is None:
            return
        problems = [group[0].problem for group in groups if group[0].problem]
        limit = ctx.collect_kwargs.get("max_new_tokens", self._cfg.rollout.max_new_tokens)
        workflows = getattr(ctx, "workflows", None)
        greedy = self._policy.rollout(problems, 1, 0.0, limit, **(workflows.as_argument() if workflows else {}))
        self._score(greedy, ctx.train_iter)
        kept, baselines = [], []
        for group, reply in zip(groups, last_rows(greedy), strict=True):
            if reply.reward is not None and _summed_parts(reply) == set().union(*map(_summed_parts, group)):
                baselines.append(reply.reward)
                kept += group
                for each in group:
                    each.extras["reward_baselines"] = reply.reward
        ctx.trajectories, lost = kept, len(groups) - len(baselines)
        ctx.info_for_logging |= {
            "greedy_reward": fmean(baselines) if baselines else None,
            "groups_without_baseline": lost,
        }
        if lost:
            self._reminder.warn(
                "%d of %d groups are not trained on, as their greedy reply has no score.", lost, len(groups)
            )
