"""What a trial saw."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ding_llm.config import Config
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import last_rows
from ding_llm.data.offline import OfflineDataset
from ding_llm.display.markup import counted
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.sizes import Sizes
from ding_llm.policies.presets import preset_of
from ding_llm.rollout.metrics import longest_reply


class TrialStep(NamedTuple):
    """One step of the trial."""

    rows: list[Experience]
    metrics: dict[str, Any]
    updates: int
    trained_share: float
    """Rows with a gradient, for each of `rows`. An expert's examples can take it above 1."""
    seconds: float
    learning_seconds: float


class Gap(NamedTuple):
    """The mean absolute difference between the sampler's and the learner's log-probs, over so many tokens."""

    size: float
    tokens: int
    moved: float = 0.0
    """How far the weights had been moved before it was measured, in log-prob per token."""


class Failures(NamedTuple):
    """The errors of one reward or workflow (`who`) on so many replies or episodes (`what`)."""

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
    """The run's own config, with `train.steps` derived."""
    policy: LLMPolicy
    """The trial's, whose config has a learning rate of 0."""
    dataset: OfflineDataset
    """The examples or pairs of an offline run; empty in any other."""
    reply_limit: int
    """The trial's `rollout.max_new_tokens`."""
    learner: Learner | None = None
    steps: list[TrialStep] = field(default_factory=list)
    failures: list[Failures] = field(default_factory=list)
    gap: Gap | None = None
    gap_after_update: Gap | None = None
    forward_seconds_per_token: float = 0.0
    engine: str = ""
    runtime_bytes: int = 0
    """The RAM that the process held before any weights loaded."""
    peak_bytes: int = 0
    warnings: list[str] = field(default_factory=list)
    error: BaseException | None = None
    seconds: float = 0.0

    @property
    def sizes(self) -> Sizes:
        return self.policy.models.sizes

    @property
    def is_offline(self) -> bool:
        return preset_of(self.cfg).data != "problems"

    @property
    def samples(self) -> bool:
        """Whether the run samples replies, and does not read them from a file."""
        return not self.is_offline and not self.cfg.data.rollouts_path

    @property
    def rows(self) -> list[Experience]:
        return [row for step in self.steps for row in step.rows]

    @property
    def episodes(self) -> list[Experience]:
        """One row for each reply or episode."""
        return last_rows(self.rows)

    @property
    def groups(self) -> list[list[Experience]]:
        return [group for step in self.steps for group in group_experiences(step.rows)]

    @property
    def noun(self) -> str:
        return "episodes" if any(row.messages is not None for row in self.rows) else "replies"

    @property
    def groups_per_step(self) -> int:
        """The groups in a step of the real run."""
        if self.is_offline:
            return min(self.cfg.train.rows_per_batch, len(self.dataset))
        return self.cfg.rollout.prompts_per_step

    @property
    def has_signal(self) -> bool:
        """Whether any reply is better than another that the advantage function compares it with."""
        if any(step.metrics.get("groups_with_signal") for step in self.steps):
            return True
        across_groups = "token_level_rewards" in self.policy.inputs and "group" not in self.policy.inputs
        return across_groups and any(step.updates for step in self.steps) and len(self.rewards) > 1

    @property
    def can_learn(self) -> bool:
        """Whether rewards differ, and in a way that gives a gradient."""
        return self.has_signal and len(self.rewards) > 1

    @property
    def varied_groups(self) -> int:
        """How many groups have unequal rewards."""
        return sum(len({row.raw_reward for row in last_rows(group) if row.scored}) > 1 for group in self.groups)

    @property
    def rewards(self) -> set[float | None]:
        """The rewards that occur, before any penalty."""
        return {row.raw_reward for row in self.episodes if row.scored}

    @property
    def needs_rewards(self) -> bool:
        inputs = self.policy.inputs
        return not self.is_offline and ("teacher_logprobs" not in inputs or "token_level_rewards" in inputs)

    @property
    def cut_by_trial(self) -> list[Experience]:
        """The replies that met the trial's own limit, and might have ended within the run's."""
        if self.reply_limit == self.cfg.rollout.max_new_tokens or not self.samples:
            return []
        return [row for row in self.episodes if row.truncated and longest_reply(row) >= self.reply_limit]

    def summary(self) -> list[str]:
        """Two lines: what was tried, and how that differs from the run."""
        cfg = self.cfg
        roles = cfg.distributed
        parts = [cfg.algorithm.name, f"{cfg.model.path} on {self.policy.device}"]
        if self.engine:
            parts.append(f"{self.engine} engine")
        if roles.collectors:
            parts.append(counted(roles.collectors, "collector"))
        if roles.learners > 1:
            parts.append(f"{roles.learners} learner ranks")

        if self.samples:
            tried = f"{len(self.episodes)} {self.noun}"
            real = self.groups_per_step * cfg.rollout.samples_per_prompt
        else:
            tried = f"{len(self.groups)} {'rows' if self.is_offline else 'stored groups'}"
            real = self.groups_per_step
        notes = [
            f"{tried} in {counted(len(self.steps), 'step')}, in {self.seconds:.0f} s.",
            f"A step of the run has {real:,}.",
            "Nothing was learned or saved.",
        ]
        if differences := self._differences():
            notes.append(f"Unlike in the run, {'; '.join(differences)}.")
        return [", ".join(parts), " ".join(notes)]

    def _differences(self) -> list[str]:
        cfg = self.cfg
        differences = []
        if self.samples and self.reply_limit < cfg.rollout.max_new_tokens:
            differences.append(f"replies were limited to {self.reply_limit} tokens")
        if cfg.distributed.max_staleness:
            differences.append("collectors and learner took turns")
        if cfg.evaluates:
            differences.append("the evaluation was loaded but not run")
        if cfg.buffer.path or cfg.buffer.input_save_path:
            differences.append("a scratch store stood in for yours")
        if cfg.resume:
            differences.append("it began from model.path, not from the checkpoint")
        return differences
