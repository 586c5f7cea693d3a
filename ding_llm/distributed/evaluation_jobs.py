"""An evaluation's replies, sampled by the collectors, so that the learner needs no engine."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ding_llm._core.failures import withheld
from ding_llm.data import Experience, Problem
from ding_llm.framework import task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.scorer import Scorer

from .failures import FailureReport, failure_reports


@dataclass
class EvaluationJob:
    """Some of the held-out problems. It brings its own workflows, and in a collector `policy` is that one's own."""

    policy: LLMPolicy
    problems: list[Problem]
    arguments: Sequence[Any]
    options: dict[str, Any]
    scorer: Scorer | None
    train_iter: int

    def run(self) -> tuple[list[Experience], dict[str, float], list[FailureReport]]:
        """The rows, what the rewards have logged, and the failures of the user's code."""
        with ExitStack() as stack, withheld() as failures:
            for part in filter(None, (self.options.get("workflows"), self.scorer)):
                stack.callback(part.close)
            rows = self.policy.rollout(self.problems, *self.arguments, **self.options)
            logged = self.scorer.score(rows, self.train_iter) if self.scorer else {}
        return rows, logged, failure_reports(failures, f"collector {task.router.node_id}")
