"""DAPO's dynamic sampling."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from ding_llm._core.failures import one_step
from ding_llm._core.log import Reminder
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, Problem, group_experiences
from ding_llm.data.episodes import last_rows
from ding_llm.framework import Middleware, Role, task
from ding_llm.framework.chain import remaining
from ding_llm.framework.halves import Step
from ding_llm.framework.middleware import load_members_state, members_state
from ding_llm.policies.presets import max_refills

from .rewards import reward_metrics
from .share import episode_ends, rollout_metrics


class group_refiller(Middleware):
    """Runs `steps`, which fetch, collect and score, until `rollout.prompts_per_step` groups have unequal rewards.

    It makes at most `algorithm.max_refills` extra rounds. The other groups are dropped and counted; those beyond the
    target are trained on too. Rewards are compared before any penalty.
    """

    roles = (Role.COLLECTOR,)
    writes = ("problems", "trajectories", "rollouts", "trajectories.reward")

    def __init__(self, cfg: ConfigLike, *steps: Step) -> None:
        self._cfg, self._steps = load_config(cfg), steps
        self._inner = steps
        self._reminder = Reminder()

    def __call__(self, ctx: Any) -> None:
        wanted, limit = self._cfg.rollout.prompts_per_step, max_refills(self._cfg)
        series = defaultdict(list)
        problems: list[Problem] = []
        sampled: list[Experience] = []
        kept: list[list[Experience]] = []
        task._lineup.unsaved |= dict.fromkeys(map(id, self._steps))  # Their state is part of this one's.
        own = [self._steps[at] for at in remaining(self._steps)] if task._looping else self._steps
        with one_step():
            for refills in range(limit + 1):  # noqa: B007
                for step in own:
                    task.forward(step, ctx, async_mode=False)
                problems += ctx.problems or []
                sampled += ctx.rollouts or []
                for name, value in ctx.info_for_logging.items():
                    series[name].append(value)
                for group in group_experiences(ctx.trajectories or []):
                    if len({each.raw_reward for each in group if each.scored}) > 1:
                        kept.append(group)
                if len(kept) >= wanted or task.finish:
                    break
        ctx.problems, ctx.rollouts, ctx.trajectories = problems, sampled, [each for group in kept for each in group]
        ctx.trajectory_end_idx = episode_ends(ctx.trajectories)
        groups = len(group_experiences(sampled))
        ctx.info_for_logging |= {
            **{name: fmean(values) for name, values in series.items() if name.startswith("rewards/")},
            **rollout_metrics(sampled, sum(series["rollout_time"])),
            **reward_metrics(sampled),
            "refills": refills,
            "dropped_groups": groups - len(kept),
        }
        if len(kept) < wanted and not (task.finish and kept):
            self._reminder.warn(
                "Only %d of %d groups have unequal rewards after %d refills (%d replies truncated, %d unscored). "
                "Raise algorithm.max_refills, or use problems that the model sometimes solves and sometimes not.",
                len(kept),
                groups,
                refills,
                sum(each.truncated for each in last_rows(sampled)),
                sum(not each.scored for each in last_rows(sampled)),
            )

    def close(self) -> None:
        for step in self._steps:
            getattr(step, "close", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        return members_state(self._steps)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._steps, state)
