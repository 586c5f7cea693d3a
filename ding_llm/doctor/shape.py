"""How many tokens a step of any size holds, going by the rows that the trial saw."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from statistics import fmean
from typing import Self

from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows, split_episodes
from ding_llm.model.workload import Workload

from .record import Trial

_MOST_GROUPS = 2000


@dataclass(frozen=True)
class Shape(Workload):
    """The workload of the rows that the trial saw."""

    sampled: float
    """The tokens of an episode that the model chose."""
    most_sampled: int

    @classmethod
    def of(cls, groups: Sequence[Sequence[Experience]]) -> Self | None:
        groups = [group for group in groups if any(row.action_mask.any() for row in group)]
        episodes = [rows for group in groups for rows in split_episodes(group) if rows[0].action_mask.any()]
        if not episodes:
            return None
        prompts = [rows[0].tokens[: rows[0].action_mask.argmax()].tolist() for rows in episodes]
        sampled = [sum(int(row.action_mask.sum()) for row in rows) for rows in episodes]
        prompt = fmean(map(len, prompts))
        return cls(
            groups=len(groups),
            samples=fmean(len(last_rows(group)) for group in groups),
            preamble=len(commonprefix(prompts)),  # noqa: RUF071
            prompt=prompt,
            rest=fmean(sum(len(row.tokens) for row in rows) for rows in episodes) - prompt,
            sampled=fmean(sampled),
            most_sampled=max(sampled),
            longest_row=max(len(row.tokens) for rows in episodes for row in rows),
        )

    def learner_tokens(self, shared: bool, budget: int) -> float:
        """`tokens`, plus the prefix that each micro-batch of `budget` tokens computes again."""
        tokens = self.tokens(shared)
        if not shared:
            return tokens
        repeated = self.prompt if self.prompt + self.samples * self.rest > budget else self.preamble
        return tokens + repeated * max((tokens - repeated) / max(budget - repeated, self.rest) - 1, 0)


def real_shape(trial: Trial) -> Shape | None:
    """The shape of a step of the real run, with rows like the trial's."""
    groups = trial.dataset[:: len(trial.dataset) // _MOST_GROUPS + 1] if trial.is_offline else trial.groups
    seen = Shape.of(groups)
    if seen is None:
        return None
    samples = trial.cfg.rollout.samples_per_prompt if trial.samples else seen.samples
    return replace(seen, groups=trial.groups_per_step, samples=samples)
