"""How soon each program teaches the demo's arithmetic. One evaluator scores both, while neither's clock runs."""

import json
import math
import random
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure
from race import OURS, markdown, overhead, race
from safetensors.torch import load_file
from turns import is_right

from ding_llm.data import Problem
from ding_llm.demo import make_problems
from ding_llm.model.source import ModelSource
from ding_llm.policies import LLMPolicy

_GOAL = 0.5
_JOB = {
    "kind": "grpo",
    "per_step": 8,
    "samples": 8,
    "new_tokens": 12,
    "lr": 1e-5,
    "save_every": 2,
    "peer_microbatch": 8,
}
_EVAL_SAMPLES = 4
_LAST_EVALUATIONS = 2


class _Point(NamedTuple):
    step: int
    seconds: float
    """Since the launch."""
    accuracy: float


_Curve = list[_Point]


def compare(name: str, args: Namespace) -> str:
    problems, held_out = make_problems()
    judge = LLMPolicy({"model.path": args.model, "model.device": args.device, "rollout.engine": "torch"})
    # With a fixed draw, every evaluation uses the same random numbers.
    questions = [Problem(row["prompt"], row["answer"], index=index, draw=0) for index, row in enumerate(held_out)]

    def accuracy() -> float:
        replies = judge.rollout(questions, _EVAL_SAMPLES, max_new_tokens=_JOB["new_tokens"])
        return mean(is_right(row.completion, row.finish_reason == "stop", row.problem.answer) for row in replies)

    def evaluate(program: str, folder: Path) -> dict:
        file = folder / "weights.safetensors"
        if not file.exists():
            return {}
        judge.load_sampler_weights(judge.version + 1, load_file(file))
        file.unlink()
        return {"accuracy": accuracy()}

    start = accuracy()
    curves: dict[str, list[_Curve]] = {}
    our_steps = []
    for seed in args.seeds:
        drawn = random.Random(seed).sample(problems, args.learning_steps * _JOB["per_step"])
        rows = [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in drawn]
        job = {"rows": rows, "seed": seed, "steps": args.learning_steps}
        job["stop_ids"] = sorted(ModelSource(args.model).stop_ids)
        reports = race(_JOB | job, args, "TRL", evaluate)
        our_steps += reports[OURS][1:]
        for who, steps in reports.items():
            curves.setdefault(who, []).append(_curve(start, steps))
        _plot(curves, args.plot)
        args.plot.with_suffix(".json").write_text(json.dumps(curves))
    return f"{_table(curves)}{overhead(our_steps)}\n\nThe curves are in {args.plot}, and their points beside it."


def _curve(first_accuracy: float, reports: list[dict]) -> _Curve:
    """A point for the start, and one for each step that was evaluated."""
    curve = [_Point(0, 0.0, first_accuracy)]
    seconds = 0.0
    for step, report in enumerate(reports, 1):
        seconds += report["seconds"]
        if "accuracy" in report:
            curve.append(_Point(step, seconds, report["accuracy"]))
    return curve


def _table(curves: dict[str, list[_Curve]]) -> str:
    """The time to the goal, and also the steps to it, which differ by luck alone, as the algorithm is the same."""
    table = []
    ours = mean(_at_goal(run, "seconds") for run in curves[OURS])
    for who, runs in curves.items():
        times, steps = ([_at_goal(run, unit) for run in runs] for unit in ("seconds", "step"))
        finals = [mean(point.accuracy for point in run[-_LAST_EVALUATIONS:]) for run in runs]
        ratio = f"{mean(times) / ours:.2f}" if 0 < ours < math.inf and math.inf not in times else ""
        whole = _listed([run[-1].seconds for run in runs], ".0f")
        table.append([who, _listed(times, ".0f"), _listed(steps, ".1f"), ratio, _listed(finals, ".2f"), whole])
    header = f"program; seconds to {_GOAL}: mean (each seed); steps to it; time / ours; final accuracy; seconds in all"
    return markdown(header, table)


def _at_goal(curve: _Curve, unit: str) -> float:
    """Where the line between two evaluations first reaches the goal; infinite if it never does."""
    if curve[0].accuracy >= _GOAL:
        return 0
    for low, high in pairwise(curve):
        if high.accuracy >= _GOAL:
            share = (_GOAL - low.accuracy) / (high.accuracy - low.accuracy)
            return getattr(low, unit) + share * (getattr(high, unit) - getattr(low, unit))
    return math.inf


def _listed(values: list[float], form: str) -> str:
    return f"{mean(values):{form}} ({', '.join(format(value, form) for value in values)})".replace("inf", "never")


def _plot(curves: dict[str, list[_Curve]], file: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for color, (who, runs) in enumerate(curves.items()):
        for run in runs:
            minutes, scores = [point.seconds / 60 for point in run], [point.accuracy for point in run]
            axes.plot(minutes, scores, ".-", color=f"C{color}", label=who if run is runs[0] else None)
    axes.axhline(_GOAL, color="gray", linestyle=":")
    axes.set(xlabel="minutes from launch", ylabel="sampled held-out accuracy", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
