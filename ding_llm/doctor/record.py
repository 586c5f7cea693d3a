"""What a trial saw."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from ding_llm.config import Config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import last_rows
from ding_llm.display.markup import counted
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.sizes import Sizes
from ding_llm.policies.presets import preset_of


class Round(NamedTuple):
    """One step of the trial."""

    rows: list[Experience]
    metrics: dict[str, Any]
    updates: int
    trained_share: float
    """Rows with a gradient, for each of `rows`. An expert's examples can take it above 1."""
    seconds: float
    learning_seconds: float


class Gap(NamedTuple):
    size: float
    tokens: int
    moved: float = 0.0
    """How far the weights had been moved before it was measured, in log-prob per token."""


class Failures(NamedTuple):
    who: str
    what: str
    errors: list[BaseException]
    attempts: int


class Learner(NamedTuple):
    """What is known of the learner once it has loaded."""

    shares_prefixes: bool
    dtype: Any
    trained_parameters: int
    helpers: tuple[str, ...]
    """Which of `reference`, `teacher` and `critic` it runs."""
    optimizer_seconds: float


@dataclass
class Trial:
    cfg: Config
    """At the run's own sizes, with `train.steps` derived."""
    policy: LLMPolicy
    dataset: list[list[Experience]]
    """The examples or pairs of an offline run."""
    reply_limit: int
    """The trial's `rollout.max_new_tokens`."""
    learner: Learner | None = None
    rounds: list[Round] = field(default_factory=list)
    failures: list[Failures] = field(default_factory=list)
    gap: Gap | None = None
    gap_after_update: Gap | None = None
    forward_seconds_per_token: float = 0.0
    engine: str = ""
    runtime_bytes: int = 0
    """What the process held before any weights loaded."""
    peak_bytes: int = 0
    warnings: list[str] = field(default_factory=list)
    error: BaseException | None = None
    seconds: float = 0.0

    @property
    def sizes(self) -> Sizes:
        return self.policy._models.sizes

    @property
    def is_offline(self) -> bool:
        return preset_of(self.cfg).data != "problems"

    @property
    def samples(self) -> bool:
        return not self.is_offline and not self.cfg.data.rollouts_path

    @property
    def rows(self) -> list[Experience]:
        return [row for each in self.rounds for row in each.rows]

    @property
    def episodes(self) -> list[Experience]:
        """One row for each reply or episode."""
        return last_rows(self.rows)

    @property
    def groups(self) -> list[list[Experience]]:
        return [group for each in self.rounds for group in group_experiences(each.rows)]

    @property
    def noun(self) -> str:
        return "episodes" if any(each.messages is not None for each in self.rows) else "replies"

    @property
    def groups_per_step(self) -> int:
        """Of the real run."""
        if self.is_offline:
            return min(self.cfg.train.rows_per_batch, len(self.dataset))
        return self.cfg.rollout.prompts_per_step

    @property
    def has_signal(self) -> bool:
        """Whether any reply is better than another that the advantage function compares it with."""
        if any(each.metrics.get("groups_with_signal") for each in self.rounds):
            return True
        across_groups = "token_level_rewards" in self.policy.inputs and "group" not in self.policy.inputs
        return across_groups and any(each.updates for each in self.rounds) and len(self.rewards) > 1

    @property
    def rewards(self) -> set[float | None]:
        """The values that occur, before any penalty."""
        return {each.raw_reward for each in self.episodes if each.scored}

    @property
    def needs_rewards(self) -> bool:
        inputs = self.policy.inputs
        return not self.is_offline and ("teacher_logprobs" not in inputs or bool(inputs & {"token_level_rewards"}))

    @property
    def was_cut_short(self) -> list[Experience]:
        """The replies that met the trial's own limit, and might have ended within the run's."""
        if self.reply_limit == self.cfg.rollout.max_new_tokens or not self.samples:
            return []
        return [each for each in self.episodes if each.truncated and longest_reply(each) >= self.reply_limit]

    def summary(self) -> list[str]:
        """What was tried, and how that differs from the run."""
        cfg, roles = self.cfg, self.cfg.distributed
        parts = [cfg.algorithm.name, f"{cfg.model.path} on {self.policy.device}"]
        parts += [f"{self.engine} engine"] if self.engine else []
        parts += [counted(roles.collectors, "collector")] if roles.collectors else []
        parts += [f"{roles.learners} learner ranks"] if roles.learners > 1 else []
        if self.samples:
            tried = f"{len(self.episodes)} {self.noun}"
            real = f"{self.groups_per_step * cfg.rollout.samples_per_prompt:,}"
        else:
            tried, real = (
                f"{len(self.groups)} {'rows' if self.is_offline else 'stored groups'}",
                f"{self.groups_per_step:,}",
            )
        notes = [
            f"{tried} in {counted(len(self.rounds), 'step')}, in {self.seconds:.0f} s. A step of the run has {real}."
        ]
        notes.append("Nothing was learned or saved.")
        differences = {
            f"replies were limited to {self.reply_limit} tokens": self.samples
            and self.reply_limit < cfg.rollout.max_new_tokens,
            "collectors and learner took turns": roles.max_staleness,
            "the evaluation was loaded but not run": cfg.evaluates,
            "a scratch store stood in for yours": cfg.buffer.path or cfg.buffer.input_save_path,
            "it began from model.path, not from the checkpoint": cfg.resume,
        }
        if listed := "; ".join(text for text, applies in differences.items() if applies):
            notes.append(f"Unlike in the run, {listed}.")
        return [", ".join(parts), " ".join(notes)]


def longest_reply(row: Experience) -> int:
    ends = [0, *(turn["end"] for turn in row.turns)] if row.turns else [0, len(row.tokens)]
    return max(int(row.action_mask[start:end].sum()) for start, end in pairwise(ends))
