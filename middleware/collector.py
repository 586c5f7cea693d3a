"""Middleware that sample replies and play episodes."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, Problem
from ding_llm.data.episodes import last_rows, own_return
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role, task
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Workflows

from .fetchers import problem_fetcher
from .rewards import reward_metrics


class rollout_collector(Middleware):
    """Samples a group of replies, or plays a group of episodes, for each of `ctx.problems`.

    `env`, `tools` and `workflow` take the place of the config's keys, and may be the objects themselves.
    `ctx.collect_kwargs` go to `policy.rollout`.
    """

    roles = (Role.COLLECTOR,)
    reads: tuple[str, ...] = ("problems",)
    writes: tuple[str, ...] = ("trajectories", "rollouts")

    def __init__(
        self,
        cfg: ConfigLike,
        policy: LLMPolicy,
        env: Any = None,
        *,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        workflow: Callable[..., Any] | str | None = None,
    ) -> None:
        self._cfg, self._policy = load_config(cfg), policy
        self._workflows = Workflows(self._cfg, env, tools, workflow)
        if self._workflows.may_score:
            self.writes += ("trajectories.reward",)

    def __call__(self, ctx: Any) -> None:
        began = time.perf_counter()
        self._publish(ctx, self._collect(ctx, ctx.problems or []), began)

    def _collect(self, ctx: Any, problems: Sequence[Problem]) -> list[Experience]:
        options = self._cfg.rollout.model_dump(include={"samples_per_prompt", "temperature", "max_new_tokens"})
        by_options = defaultdict(list)
        for problem in problems:
            own = problem.settings or {}
            repeats = {"samples_per_prompt": own["repeat_times"]} if "repeat_times" in own else {}
            by_options[tuple((options | repeats | own.get("rollout_args", {}) | ctx.collect_kwargs).items())].append(
                problem
            )
        return [
            each
            for key, share in by_options.items()
            for each in self._policy.rollout(share, **dict(key), **self._workflows.as_argument())
        ]

    def _publish(self, ctx: Any, experiences: list[Experience], began: float) -> None:
        ctx.policy_version = getattr(self._policy, "version", ctx.policy_version)
        ctx.trajectories, ctx.rollouts, ctx.workflows = experiences, list(experiences), self._workflows
        ctx.trajectory_end_idx = episode_ends(experiences)
        ctx.env_step += _replies(experiences)
        ctx.env_episode += len(ctx.trajectory_end_idx)
        ctx.info_for_logging |= rollout_metrics(experiences, time.perf_counter() - began)
        if own_return(experiences) is not None:
            ctx.info_for_logging |= reward_metrics(experiences)


class StepCollector(rollout_collector):
    """DI-engine's collector, which needs no fetcher: plays rounds of seeds until it has enough steps.

    A round is `rollout.prompts_per_step` groups of whole episodes, so it may pass `rollout.env_steps_per_collect`.
    """

    reads = ()
    writes = ("problems", "trajectories", "rollouts")

    def __init__(self, cfg: ConfigLike, policy: LLMPolicy, env: Any = None, random_collect_size: int = 0) -> None:
        if random_collect_size:
            raise InputError("Random actions have no sampled tokens to train on. Set random_collect_size=0.")
        super().__init__(cfg, policy, env)
        data = self._cfg.data
        self._fetcher = problem_fetcher(self._cfg, None if data.path or data.tasksets else range(data.seeds))

    def __call__(self, ctx: Any) -> None:
        began, wanted = time.perf_counter(), self._cfg.rollout.env_steps_per_collect or 0
        problems, experiences = list[Problem](), list[Experience]()
        while True:
            self._fetcher(ctx)
            problems += ctx.problems
            experiences += (new := self._collect(ctx, ctx.problems))
            if _replies(experiences) >= wanted or task.finish or not _replies(new):
                break
        ctx.problems = problems
        self._publish(ctx, experiences, began)

    def state_dict(self) -> dict[str, Any]:
        return self._fetcher.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._fetcher.load_state_dict(state)


def episode_ends(experiences: Sequence[Experience]) -> list[int]:
    return [at for at, each in enumerate(experiences) if not each.continued]


def _replies(experiences: Sequence[Experience]) -> int:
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
