"""Middleware that sample replies and play episodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ding_llm.config import ConfigLike, load_config
from ding_llm.config.checks import enforce, staleness_findings
from ding_llm.display.objects import attach_tokenizer
from ding_llm.distributed.collect_ahead import CollectAhead
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OnlineRLContext, Role, task
from ding_llm.framework.halves import Step
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import ToolEntry, Workflows
from ding_llm.rollout.collection import Collection, GroupSampler
from ding_llm.rollout.metrics import count_replies, episode_ends

from .fetchers import problem_fetcher


class rollout_collector(Middleware):
    """Samples a group of replies, or plays a group of episodes, for each of `ctx.problems`.

    `env`, `tools`, `agent` and `workflow` take the place of the config's keys, and may be the objects themselves.
    `ctx.collect_kwargs` go to `policy.rollout`. With `distributed.collectors`, the work is done in other processes,
    and so is that of the `per_group` middleware right after it: see `CollectAhead`, which this then builds.
    """

    roles = (Role.COLLECTOR,)
    reads: tuple[str, ...] = ("problems",)
    writes: tuple[str, ...] = ("trajectories", "rollouts")
    saves_children = True

    def __init__(
        self,
        cfg: ConfigLike,
        policy: LLMPolicy,
        env: Any = None,
        *,
        tools: Sequence[ToolEntry] | None = None,
        workflow: Callable[..., Any] | str | None = None,
        agent: Callable[..., Any] | str | None = None,
    ) -> None:
        self._cfg = load_config(cfg)
        self.policy = policy
        self.plays_episodes = bool(env is not None or tools or workflow or agent)
        self._workflows = Workflows(self._cfg, env, tools, workflow, agent)
        if self._workflows.may_score:
            self.writes += ("trajectories.reward",)
        self._sampler = GroupSampler(self._cfg, policy, self._workflows)
        enforce(staleness_findings(self._cfg))
        self._collect_ahead: CollectAhead | None = None
        self.children = []
        if self._cfg.distributed.collectors:
            self._collect_ahead = CollectAhead(self._cfg, policy, self._sampler)
            self.children = [self._collect_ahead]

    def __call__(self, ctx: OnlineRLContext) -> None:
        if self._collect_ahead and self._collect_ahead.fetches_ahead:
            # On this thread, not on the task's pool. The task runs its backward half.
            task.forward(self._collect_ahead, ctx, async_mode=False)
        else:
            self._collect_now(ctx).write_to(ctx)
        self._count(ctx)

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        return self._collect_ahead.take_over(before, after) if self._collect_ahead else ()

    def state_dict(self) -> dict[str, Any]:
        return {"remote": self._collect_ahead.state_dict()} if self._collect_ahead else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "remote" not in state:
            return
        if state["remote"]["orders"] and not (self._collect_ahead and self._collect_ahead.steps_ahead):
            raise InputError("The checkpoint holds problems that were drawn ahead. Keep its distributed.max_staleness.")
        if self._collect_ahead:
            self._collect_ahead.load_state_dict(state["remote"])

    def close(self) -> None:
        self._workflows.close()
        if self._collect_ahead:
            self._collect_ahead.close()

    def _collect_now(self, ctx: OnlineRLContext) -> Collection:
        if self._collect_ahead:
            return self._collect_ahead.collect_now(ctx)
        return self._sampler.sample(ctx.problems or [], ctx.collect_kwargs)

    def _count(self, ctx: OnlineRLContext) -> None:
        """Add what was collected to the counters, and set the fields that describe it."""
        rollouts = ctx.rollouts or []
        ctx.policy_version = getattr(self.policy, "version", ctx.policy_version)
        ctx.workflows = self._workflows
        ctx.trajectory_end_idx = episode_ends(ctx.trajectories or [])
        ctx.env_step += count_replies(rollouts)
        ctx.env_episode += len(episode_ends(rollouts))
        if self._collect_ahead:
            ctx.info_for_logging |= self._collect_ahead.metrics()
            attach_tokenizer(rollouts, self.policy.tokenizer)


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
        self.children = [self._fetcher, *self.children]

    def __call__(self, ctx: OnlineRLContext) -> None:
        missing_steps = self._cfg.rollout.env_steps_per_collect or 0
        problems = []
        rounds = []
        while True:
            rounds.append(self._play_round(ctx))
            problems += ctx.problems or []
            new_steps = count_replies(rounds[-1].rollouts)
            missing_steps -= new_steps
            if missing_steps <= 0 or task.finish or not new_steps:
                break
        ctx.problems = problems
        Collection.join(rounds, concurrent=False).write_to(ctx)
        self._count(ctx)

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        return super().take_over([self._fetcher], after)

    def state_dict(self) -> dict[str, Any]:
        return self._fetcher.state_dict() | super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._fetcher.load_state_dict(state)
        super().load_state_dict(state)

    def _play_round(self, ctx: OnlineRLContext) -> Collection:
        if self._collect_ahead and self._collect_ahead.fetches_ahead:
            _, collection = self._collect_ahead.next_step(ctx)  # Its own fetcher has no backward half to finish.
            return collection
        self._fetcher(ctx)
        return self._collect_now(ctx)
