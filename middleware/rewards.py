"""Middleware that score replies."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

import torch

from ding_llm._core.log import Reminder, logger
from ding_llm._core.signals import interruptible
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import joined, last_rows, split_episodes
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, OnlineRLContext, Role
from ding_llm.framework.middleware import load_members_state, members_state
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import overlong_buffer_tokens
from ding_llm.rewards.scorer import Reward, Scorer
from ding_llm.rollout.metrics import longest_reply, reward_metrics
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
        self._cfg = load_config(cfg)
        self.policy = policy
        if self._cfg.algorithm.implicit_kl_coef and policy is None:
            raise InputError("algorithm.implicit_kl_coef needs the reference model. Pass policy= to reward_mapper.")
        if reward is not None and self._cfg.reward and reward != self._cfg.reward:
            logger.warning("%s scores with the reward that it was given, not the config's.", type(self).__name__)
        self._scorer = Scorer(self._cfg, reward)
        self._buffer_tokens = overlong_buffer_tokens(self._cfg)
        self._reminder = Reminder()
        self.ends_on_learner = self._cfg.algorithm.implicit_kl_coef > 0  # Only the learner has the reference.
        if self.ends_on_learner and type(self).__call__ is not reward_mapper.__call__:
            self.per_group = False  # A subclass's own call cannot be split.

    def __call__(self, ctx: OnlineRLContext) -> None:
        self.end(ctx, self.begin(ctx))

    def begin(self, ctx: OnlineRLContext) -> list[Experience]:
        """Score the replies, and return them."""
        if not ctx.trajectories:
            return []
        logged = self._score(ctx.trajectories, ctx.train_iter)
        ctx.info_for_logging |= {f"rewards/{name}": value for name, value in logged.items()}
        return ctx.trajectories

    def end(self, ctx: OnlineRLContext, rows: Sequence[Experience]) -> None:
        """Take the penalties off their rewards, and log those."""
        if not rows:
            return
        self._subtract_penalties(rows)
        metrics = reward_metrics(rows)
        ctx.info_for_logging |= metrics
        if metrics["unscored"]:
            self._reminder.warn(
                "%d of %d replies have no score and are not trained on.", metrics["unscored"], len(last_rows(rows))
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

    def _score(self, experiences: Sequence[Experience], train_iter: int) -> dict[str, float]:
        """Returns the metrics that the functions gave."""
        with interruptible():
            return self._scorer.score(experiences, train_iter)

    def _subtract_penalties(self, experiences: Sequence[Experience]) -> None:
        """It starts from the raw rewards, so a call that was interrupted can be made again."""
        settings = self._cfg.algorithm
        if not (self._buffer_tokens or settings.implicit_kl_coef):
            return
        scored = [row for row in experiences if row.scored]
        if settings.implicit_kl_coef and self.policy:
            for row, reference in zip(scored, self.policy.reference_logprobs(scored), strict=True):
                row.extras["ref_logprob"] = reference  # Spares the learner the same pass.
        for rows in split_episodes(scored):
            episode = joined(rows)
            raw_reward = rows[-1].raw_reward or 0.0
            reward = raw_reward - settings.overlong_penalty * self._overlong_share(episode)
            if settings.implicit_kl_coef:
                sample = {
                    "old_logprobs": episode.per_token("logprobs")[episode.action_mask],
                    "ref_logprobs": episode.extras["ref_logprob"][episode.action_mask],
                    "reward": reward,
                }
                reward = calculate_reward_with_implicit_kl(sample, settings.implicit_kl_coef)
            for row in rows:
                row.info["raw_reward"] = raw_reward
                row.reward = reward

    def _overlong_share(self, experience: Experience) -> float:
        """How far the longest reply reaches into the overlong buffer, from 0 to 1. Each reply has its own limit."""
        if not self._buffer_tokens:
            return 0.0
        spare = self._cfg.rollout.max_new_tokens - longest_reply(experience)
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

    def begin(self, ctx: OnlineRLContext) -> list[Experience]:
        """Sample and score the greedy replies, and return them."""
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
        self._score(greedy, ctx.train_iter)
        return list(greedy)

    def end(self, ctx: OnlineRLContext, rows: Sequence[Experience]) -> None:
        """Take the penalties off their rewards, and give those to the groups."""
        if not rows:
            return
        self._subtract_penalties(rows)
        groups = group_experiences(ctx.trajectories or [])
        kept = []
        baselines = []
        for group, reply in zip(groups, last_rows(rows), strict=True):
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
