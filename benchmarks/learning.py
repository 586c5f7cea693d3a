"""How soon each program teaches the demo's arithmetic. One evaluator scores both, while neither's clock runs."""

import math
import random
from argparse import Namespace
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure
from race import OURS, markdown, race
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
    "peer_microbatch": 16,
}
_EVAL_SAMPLES = 4
_Curve = list[tuple[float, float]]


def compare(name: str, args: Namespace) -> str:
    problems, held_out = make_problems()
    judge = LLMPolicy({"model.path": args.model, "model.device": args.device, "rollout.engine": "torch"})
    # With a fixed draw, every evaluation uses the same random numbers.
    questions = [Problem(row["prompt"], row["answer"], index=at, draw=0) for at, row in enumerate(held_out)]

    def accuracy() -> float:
        replies = judge.rollout(questions, _EVAL_SAMPLES, max_new_tokens=_JOB["new_tokens"])
        return mean(is_right(each.completion, each.finish_reason == "stop", each.problem.answer) for each in replies)

    def evaluate(program: str, folder: Path) -> dict:
        if not (file := folder / "weights.safetensors").exists():
            return {}
        judge.load_sampler_weights(judge.version + 1, load_file(file))
        file.unlink()
        return {"accuracy": accuracy()}

    start, curves = accuracy(), dict[str, list[_Curve]]()
    for seed in args.seeds:
        drawn = random.Random(seed).sample(problems, args.learning_steps * _JOB["per_step"])
        rows = [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in drawn]
        job = {"rows": rows, "seed": seed, "steps": args.learning_steps}
        job["stop_ids"] = sorted(ModelSource(args.model).stop_ids)
        for who, steps in race(_JOB | job, args, "TRL", evaluate).items():
            timed = zip(accumulate(each["seconds"] for each in steps), steps, strict=True)
            points = [(seconds, each["accuracy"]) for seconds, each in timed if "accuracy" in each]
            curves.setdefault(who, []).append([(0.0, start), *points])
    _plot(curves, args.plot)
    table = []
    for who, runs in curves.items():
        times, finals = [seconds_to_goal(run) for run in runs], [run[-1][1] for run in runs]
        ratio = mean(times) / mean(map(seconds_to_goal, curves[OURS]))
        table.append([who, _listed(times, ".0f"), _listed(finals, ".2f"), f"{ratio:.2f}"])
    header = f"program; seconds to {_GOAL}: mean (each seed); final accuracy; time / ours"
    return f"{markdown(header, table)}\n\nThe curves are in {args.plot}."


def seconds_to_goal(curve: _Curve) -> float:
    """Where the line between two evaluations first reaches the goal; infinite if it never does."""
    for (before, low), (after, high) in pairwise(curve):
        if low < _GOAL <= high:
            return before + (after - before) * (_GOAL - low) / (high - low)
    return math.inf


def _listed(values: list[float], form: str) -> str:
    return f"{mean(values):{form}} ({', '.join(format(each, form) for each in values)})"


def _plot(curves: dict[str, list[_Curve]], file: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for color, (who, runs) in enumerate(curves.items()):
        for run in runs:
            minutes, scores = [seconds / 60 for seconds, _ in run], [score for _, score in run]
            axes.plot(minutes, scores, ".-", color=f"C{color}", label=who if run is runs[0] else None)
    axes.axhline(_GOAL, color="gray", linestyle=":")
    axes.set(xlabel="minutes from launch", ylabel="sampled held-out accuracy", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
