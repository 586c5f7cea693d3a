"""A run as a comparison sees it: its settings, its evaluations, and whether it has finished."""

import os
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from . import settings
from .intervals import t_quantile
from .lines import Records
from .problem_scores import FILE, SetScores, read_sets
from .run import Run
from .status import STATUS_FILE
from .uncertainty import Scale, Term


@dataclass(eq=False)
class Evaluation:
    step: int
    """The optimizer steps before it."""
    seconds: float | None
    """The time of training before it."""
    figures: dict[str, Any]
    """Its line of `evals.jsonl`."""
    sets: dict[str, SetScores]
    """Empty if the problems' rewards were not stored. A lone set has no name."""
    fingerprint: str | None

    @property
    def metric(self) -> str:
        return "loss" if "loss" in self.figures and "reward" not in self.figures else "reward"

    @property
    def score(self) -> float | None:
        score: float | None = self.figures.get("reward_floor", self.figures.get(self.metric))
        return score

    @cached_property
    def rewards(self) -> dict[str, dict[str, list[float | None]]]:
        """By set and problem. A problem that a set holds twice is one, with the replies of both."""
        found: dict[str, dict[str, list[float | None]]] = {}
        for name, scores in self.sets.items():
            by_problem = found[name] = {}
            for problem, rewards in zip(scores.problems, scores.rewards, strict=True):
                if rewards:
                    by_problem[problem["id"]] = by_problem.get(problem["id"], []) + rewards
        return found

    @cached_property
    def scale(self) -> Scale | None:
        seen = {reward for scores in self.sets.values() for rewards in scores.rewards for reward in rewards}
        scored = [reward for reward in seen if reward is not None]
        return Scale(min(scored), max(scored), seen <= {0, 1, None}) if scored else None

    def logged_terms(self) -> tuple[Term, ...]:
        """The variance between problems that the logged intervals stand for, each by its longer side."""
        figures = self.figures
        keys = [key for key in figures if "mean@" in key and not key.endswith(("_low", "_high"))]
        keys = [key for key in keys if "/" in key] or keys
        terms = []
        for key in keys:
            low, high = figures.get(f"{key}_low"), figures.get(f"{key}_high")
            if low is None or high is None:
                return ()
            freedom = figures[f"{key.partition('mean@')[0]}problems"] - 1
            margin = max(figures[key] - low, high - figures[key]) / len(keys)
            terms.append(Term((margin / t_quantile(freedom)) ** 2, freedom))
        return tuple(terms)


class Result:
    """One run. The folder of `ding-llm eval RUN` stands for that run, and one of any other model for the model."""

    def __init__(self, run: Run, eval_set: str | None = None) -> None:
        self.run = run
        self.metrics = run.metrics
        self.own_values = self.values = settings.values_of(run)
        self.origin = run
        """The run that trained the model."""
        self.is_evaluation = not self.metrics and self._has("eval_rollouts.jsonl") and not self._has("checkpoints")
        if self.is_evaluation and (trained := _run_that_saved(self.values["model.path"])):
            self.origin = trained
            self.values = settings.with_training(self.values, settings.values_of(trained))
            self.metrics = trained.metrics
        self.is_fixed = self.is_evaluation and self.origin is run
        """It is a given model, which has no seeds."""
        self.last_step: int = self.metrics[-1].get("train_iter", 0) if self.metrics else 0
        self._scores = Records(run.folder / FILE)
        self.evaluations = self._evaluations(eval_set)
        """By step."""
        self.seed = self._seed()

    @property
    def name(self) -> str:
        return shown_path(self.run.folder)

    @property
    def is_finished(self) -> bool:
        """Whether it ended as planned, with an evaluation of its last weights."""
        if self.is_evaluation:
            return True
        if not self.metrics or self.last_step not in self.evaluations:
            return False
        if self._has(STATUS_FILE):
            return self.run.status.state == "finished"
        # Earlier releases wrote no status.
        if any(map(self._has, ("checkpoints/final", "model", "result.json"))):
            return True
        if isinstance(steps := self.values["train.steps"], int):
            return bool(self.metrics[-1].get("step", 0) >= steps)
        return not self._has("checkpoints")

    @property
    def damaged_lines(self) -> int:
        return len(self._scores.damaged)

    def _seed(self) -> int:
        """Where the config has only the name of a variable, the evaluations have its value."""
        if isinstance(seed := self.values["seed"], int):
            return seed
        return next((int(line["seed"]) for line in Records(self.origin.folder / FILE).read()[-1:]), 0)

    def _has(self, name: str) -> bool:
        return (self.run.folder / name).exists()

    def _evaluations(self, eval_set: str | None) -> dict[int, Evaluation]:
        logged = self.run.evals  # First, as a live run writes an evaluation's rewards before its figures.
        lines = self._scores.read()
        sets_at = read_sets(lines)
        fingerprints = {line["train_iter"]: line["fingerprint"] for line in lines}
        steps = [line.get("train_iter", 0) for line in self.metrics]
        times = [max(line.get("step_time", 0) - line.get("eval_time", 0), 0) for line in self.metrics]
        elapsed = [0.0, *accumulate(times)]
        found = {}
        for figures in logged:
            sets = sets_at.get(figures["train_iter"], {})
            if eval_set is not None:
                prefix = f"{eval_set}/"
                if f"{prefix}problems" not in figures:
                    continue
                sets = {name: scores for name, scores in sets.items() if name == eval_set}
                figures = {"train_iter": figures["train_iter"]} | {
                    key.removeprefix(prefix): value for key, value in figures.items() if key.startswith(prefix)
                }
            if len(sets) == 1:
                sets = {"": next(iter(sets.values()))}
            step = self.last_step if self.is_evaluation else figures["train_iter"]
            seconds = elapsed[bisect_right(steps, step)] if any(times) else None
            found[step] = Evaluation(step, seconds, figures, sets, fingerprints.get(figures["train_iter"]))
        return found


def shown_path(folder: Path) -> str:
    return str(folder).removeprefix(os.getcwd() + os.sep)


def _run_that_saved(model: str | None) -> Run | None:
    folder = Path(model or "").parent
    is_final_model = Path(model or "").name == "model"
    if is_final_model and (folder / "metrics.jsonl").exists() and (run := Run(folder)).config:
        return run
    return None
