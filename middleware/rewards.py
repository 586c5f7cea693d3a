"""Middleware that score replies."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ding_llm._core.log import Reminder, logger
from ding_llm._core.signals import interruptible
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import joined, split_episodes
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, OnlineRLContext, Role
from ding_llm.framework.middleware import load_members_state, members_state
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import overlong_buffer_tokens
from ding_llm.rewards.scorer import Reward, Scorer
from ding_llm.rollout.metrics import longest_reply, reward_metrics
from ding_llm.utils import calculate_reward_with_implicit_kl


class _Episode(NamedTuple):
    rows: Sequence[Experience]
    reward: float | None
    """Before the implicit KL. After an interrupt, the learner ends the step again, from this."""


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
        self._cfg = load_config(cfg)
        self.policy = policy
        if self._cfg.algorithm.implicit_kl_coef and policy is None:
            raise InputError("algorithm.implicit_kl_coef needs the reference model. Pass policy= to reward_mapper.")
        if reward is not None and self._cfg.reward and reward != self._cfg.reward:
            logger.warning("%s scores with the reward that it was given, not the config's.", type(self).__name__)
        self._scorer = Scorer(self._cfg, reward)
        self._buffer_tokens = overlong_buffer_tokens(self._cfg)
        self._reminder = Reminder()
        if self._cfg.algorithm.implicit_kl_coef:  # Only the learner has the reference.
            can_be_split = type(self).__call__ is reward_mapper.__call__
            self.ends_on_learner = can_be_split
            self.per_group = self.per_group and can_be_split

    def __call__(self, ctx: OnlineRLContext) -> None:
        self.end_on_learner(ctx, self.begin_in_collector(ctx))

    def begin_in_collector(self, ctx: OnlineRLContext) -> list[_Episode]:
        """Score the replies, which needs no reference."""
        if not ctx.trajectories:
            return []
        episodes, logged = self._score(ctx.trajectories, ctx.train_iter)
        ctx.info_for_logging |= {f"rewards/{name}": value for name, value in logged.items()}
        return episodes

    def end_on_learner(self, ctx: OnlineRLContext, begun: Sequence[_Episode]) -> None:
        """Take the implicit KL off their rewards, and log those."""
        if not begun:
            return
        self._subtract_implicit_kl(begun)
        metrics = reward_metrics([episode.rows[-1] for episode in begun])
        ctx.info_for_logging |= metrics
        if metrics["unscored"]:
            self._reminder.warn(
                "%d of %d replies have no score and are not trained on.", metrics["unscored"], len(begun)
            )

    def around_run(self, ctx: Context) -> AbstractContextManager[Any]:
        if not self._cfg.distributed.collectors:
            self.load_reward_models()
        return super().around_run(ctx)

    def load_reward_models(self) -> None:
        """Load them before the engine starts, which takes the memory that is left."""
        self._scorer.load_models(self._cfg.data.tasksets)

    def close(self) -> None:
        self._scorer.close()

    def state_dict(self) -> dict[str, Any]:
        return members_state(self._functions())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._functions(), state)

    def _functions(self) -> list[Any]:
        """The functions whose state is saved. That of a module is its weights, which scoring does not change."""
        return [fn for fn in self._scorer.functions if not isinstance(fn, torch.nn.Module)]

    def _score(self, experiences: Sequence[Experience], train_iter: int) -> tuple[list[_Episode], dict[str, float]]:
        """Score them and take off the overlong penalty. Also returns the metrics that the functions gave."""
        with interruptible():
            logged = self._scorer.score(experiences, train_iter)
        episodes = split_episodes(experiences)
        if self._buffer_tokens or self._cfg.algorithm.implicit_kl_coef:
            for rows in filter(lambda rows: rows[-1].scored, episodes):
                self._subtract_overlong_penalty(rows)
        return [_Episode(rows, rows[-1].reward) for rows in episodes], logged

    def _subtract_overlong_penalty(self, rows: Sequence[Experience]) -> None:
        raw_reward = rows[-1].reward or 0.0
        reward = raw_reward - self._cfg.algorithm.overlong_penalty * self._overlong_share(rows)
        for row in rows:
            row.reward = reward
            row.info["raw_reward"] = raw_reward

    def _subtract_implicit_kl(self, episodes: Sequence[_Episode]) -> None:
        coef = self._cfg.algorithm.implicit_kl_coef
        if not coef or self.policy is None:
            return
        scored = [episode for episode in episodes if episode.rows[-1].scored]
        all_rows = [row for episode in scored for row in episode.rows]
        for row, reference in zip(all_rows, self.policy.reference_logprobs(all_rows), strict=True):
            row.extras["ref_logprob"] = reference  # Spares the learner the same pass.
        for rows, reward in scored:
            whole = joined(rows)
            sample = {
                "old_logprobs": whole.per_token("logprobs")[whole.action_mask],
                "ref_logprobs": whole.extras["ref_logprob"][whole.action_mask],
                "reward": reward,
            }
            with_kl = calculate_reward_with_implicit_kl(sample, coef)
            for row in rows:
                row.reward = with_kl

    def _overlong_share(self, rows: Sequence[Experience]) -> float:
        """How far the longest reply reaches into the overlong buffer, from 0 to 1. Each reply has its own limit."""
        if not self._buffer_tokens:
            return 0.0
        spare = self._cfg.rollout.max_new_tokens - longest_reply(joined(rows))
        return min(max(1 - spare / self._buffer_tokens, 0.0), 1.0)


def _summed_parts(experience: Experience) -> set[str]:
    """The parts of a weighted sum that gave a number. Rewards that are made of different ones cannot be compared."""
    return {name for name, value in experience.info.get("reward_parts", {}).items() if value is not None}


class greedy_baseline(reward_mapper):
    """For ReMax: scores one greedy reply to each problem, and gives that to the group as `reward_baselines`."""

    reads = ("trajectories", "trajectories.reward")  # type: ignore[assignment]
    writes = ("trajectories.reward_baselines",)

    def __init__(self, cfg: ConfigLike, policy: LLMPolicy, reward: Reward | None = None) -> None:
        super().__init__(cfg, reward, policy=policy)

    def begin_in_collector(self, ctx: OnlineRLContext) -> list[_Episode]:
        """Sample and score the greedy replies."""
        groups = group_experiences(ctx.trajectories or [])
        if not groups or self.policy is None:
            return []
        problems = [group[0].problem for group in groups if group[0].problem]
        limit = ctx.collect_kwargs.get("max_new_tokens", self._cfg.rollout.max_new_tokens)
        workflows = getattr(ctx, "workflows", None)  # Left there by the collector.
        options = {name: ctx.collect_kwargs[name] for name in ("stop", "thinking_tokens") if name in ctx.collect_kwargs}
        greedy = self.policy.rollout(
            problems, 1, 0.0, limit, **options, **(workflows.as_argument() if workflows else {})
        )
        episodes, _ = self._score(greedy, ctx.train_iter)
        return episodes

    def end_on_learner(self, ctx: OnlineRLContext, begun: Sequence[_Episode]) -> None:
        """Take the implicit KL off their rewards, and give those to the groups."""
        if not begun:
            return
        self._subtract_implicit_kl(begun)
        groups = group_experiences(ctx.trajectories or [])
        kept = []
        baselines = []
        for group, episode in zip(groups, begun, strict=True):
            reply = episode.rows[-1]
            if reply.reward is not None and _summed_parts(reply) == set().union(*map(_summed_parts, group)):
                baselines.append(reply.reward)
                kept += group
                for row in group:
                    row.extras["reward_baselines"] = reply.reward
        ctx.trajectories = kept
        lost = len(groups) - len(baselines)
        ctx.info_for_logging |= {
            "greedy_reward": fmean(baselines) if baselines else None,
            "groups_without_baseline": lost,
        }
        if lost:
            self._reminder.warn(
                "%d of %d groups are not trained on, as their greedy reply has no score.", lost, len(groups)
            )
