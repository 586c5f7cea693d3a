"""DAPO's dynamic sampling."""

from collections import defaultdict
from statistics import fmean

from ding_llm._core.failures import one_step
from ding_llm._core.log import Reminder
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, Problem, group_experiences
from ding_llm.data.episodes import last_rows
from ding_llm.framework import Composite, OnlineRLContext, Role, task
from ding_llm.framework.chain import offer_take_over
from ding_llm.framework.halves import Step
from ding_llm.policies.presets import max_refills
from ding_llm.rollout.metrics import episode_ends, reward_metrics, rollout_metrics


class group_refiller(Composite):
    """Runs `steps`, which fetch, collect and score, until `rollout.prompts_per_step` groups have unequal rewards.

    It makes at most `algorithm.max_refills` extra rounds. The other groups are dropped and counted; those beyond the
    target are trained on too. Rewards are compared before any penalty.
    """

    roles = (Role.COLLECTOR,)
    writes = ("problems", "trajectories", "rollouts", "trajectories.reward")

    def __init__(self, cfg: ConfigLike, *steps: Step) -> None:
        self._cfg = load_config(cfg)
        self.children = steps
        self._reminder = Reminder()

    def __call__(self, ctx: OnlineRLContext) -> None:
        wanted = self._cfg.rollout.prompts_per_step
        steps = self.children
        if task.is_looping:  # A collector may run some of the others by itself.
            steps = [steps[index] for index in offer_take_over(steps)]
        series = defaultdict(list)
        problems: list[Problem] = []
        sampled: list[Experience] = []
        kept: list[list[Experience]] = []
        with one_step():
            for refills in range(max_refills(self._cfg) + 1):  # noqa: B007
                for step in steps:
                    task.forward(step, ctx, async_mode=False)
                problems += ctx.problems or []
                sampled += ctx.rollouts or []
                for name, value in ctx.info_for_logging.items():
                    series[name].append(value)
                kept += filter(_has_unequal_rewards, group_experiences(ctx.trajectories or []))
                if len(kept) >= wanted or task.finish:
                    break
        ctx.problems = problems
        ctx.rollouts = sampled
        ctx.trajectories = [row for group in kept for row in group]
        ctx.trajectory_end_idx = episode_ends(ctx.trajectories)
        ctx.info_for_logging |= {
            **{name: fmean(values) for name, values in series.items() if name.startswith("rewards/")},
            **rollout_metrics(sampled, sum(series["rollout_time"])),
            **reward_metrics(sampled),
            "refills": refills,
            "dropped_groups": len(group_experiences(sampled)) - len(kept),
        }
        if len(kept) < wanted and not (task.finish and kept):
            self._warn_of_shortfall(len(kept), sampled, refills)

    def _warn_of_shortfall(self, kept: int, sampled: list[Experience], refills: int) -> None:
        self._reminder.warn(
            "Only %d of %d groups have unequal rewards after %d refills (%d replies truncated, %d unscored). "
            "Raise algorithm.max_refills, or use problems that the model sometimes solves and sometimes not.",
            kept,
            len(group_experiences(sampled)),
            refills,
            sum(row.truncated for row in last_rows(sampled)),
            sum(not row.scored for row in last_rows(sampled)),
        )


def _has_unequal_rewards(group: list[Experience]) -> bool:
    return len({row.raw_reward for row in group if row.scored}) > 1
