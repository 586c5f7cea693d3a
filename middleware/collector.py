"""Middleware that sample replies and play episodes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ding_llm._core.kernel import in_kernel
from ding_llm.config import ConfigLike, load_config
from ding_llm.display.objects import remember
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role, task
from ding_llm.framework.halves import Step
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Workflows

from .fetchers import problem_fetcher
from .remote import RemoteCollection
from .sampler import Sampler
from .share import Share, episode_ends, replies


class rollout_collector(Middleware):
    """Samples a group of replies, or plays a group of episodes, for each of `ctx.problems`.

    `env`, `tools` and `workflow` take the place of the config's keys, and may be the objects themselves.
    `ctx.collect_kwargs` go to `policy.rollout`. With `distributed.collectors`, the work is done in other processes,
    and so is that of the `per_group` middleware right after it.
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
        self.plays_episodes = bool(env is not None or tools or workflow)
        if self._workflows.may_score:
            self.writes += ("trajectories.reward",)
        if self._cfg.distributed.max_staleness and not self._cfg.distributed.collectors:
            raise InputError("distributed.max_staleness has no effect in one process. Set distributed.collectors too.")
        sampler = Sampler(self._cfg, policy, self._workflows)
        self._remote = RemoteCollection(self._cfg, policy, sampler) if self._cfg.distributed.collectors else None
        self._collect = self._remote or sampler

    def __call__(self, ctx: Any) -> None:
        self._publish(ctx, self._collect(ctx))

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        return self._remote.take_over(before, after) if self._remote else ()

    def state_dict(self) -> dict[str, Any]:
        return {"remote": self._remote.state_dict()} if self._remote else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("remote", {}).get("orders") and not (self._remote and self._remote.ahead):
            raise InputError("The checkpoint holds problems that were drawn ahead. Keep its distributed.max_staleness.")
        if self._remote and "remote" in state:
            self._remote.load_state_dict(state["remote"])

    def around_run(self, ctx: Any) -> AbstractContextManager[Any]:
        if self._remote:
            self._remote.refresh()
        return super().around_run(ctx)

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def _publish(self, ctx: Any, share: Share) -> None:
        ctx.policy_version = getattr(self._policy, "version", ctx.policy_version)
        ctx.trajectories, ctx.rollouts, ctx.workflows = share.trajectories, share.rollouts, self._workflows
        if self._remote and in_kernel():
            remember(share.rollouts, self._policy.tokenizer)
        ctx.trajectory_end_idx = episode_ends(share.trajectories)
        ctx.env_step += replies(share.rollouts)
        ctx.env_episode += len(episode_ends(share.rollouts))
        ctx.info_for_logging |= share.metrics | (self._remote.metrics() if self._remote else {})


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
        self._inner = [self._fetcher]

    def __call__(self, ctx: Any) -> None:
        problems, shares, missing = [], [], self._cfg.rollout.env_steps_per_collect or 0
        while True:
            if not (self._remote and self._remote.runs_ahead):
                self._fetcher(ctx)
            shares.append(self._collect(ctx))
            problems += ctx.problems
            missing -= (new := replies(shares[-1].rollouts))
            if missing <= 0 or task.finish or not new:
                break
        ctx.problems = problems
        self._publish(ctx, Share.joined(shares, side_by_side=False))

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        return super().take_over([self._fetcher], after)

    def state_dict(self) -> dict[str, Any]:
        return self._fetcher.state_dict() | super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._fetcher.load_state_dict(state)
        super().load_state_dict(state)
