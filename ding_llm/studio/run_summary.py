"""Is it learning? A line on each run."""

from collections.abc import Mapping, Sequence
from math import sqrt
from pathlib import PurePath
from typing import Any

import pandas as pd

from ding_llm.display.curves import points
from ding_llm.display.markup import counted, escape, number

HEADINGS = ("Run", "Algorithm", "Model", "Steps", "Training", "Held out")
_FEWEST_STEPS = 8

Lines = Sequence[Mapping[str, Any]]


def trend(values: Sequence[float], lower_is_better: bool = False) -> tuple[float, float, str]:
    """The means of the first and last quarter, and whether they differ by more than noise does in 19 of 20 runs."""
    series = pd.Series(values, dtype=float)
    size = max(len(values) // 4, 1)
    first, last = float(series[:size].mean()), float(series[-size:].mean())
    if len(values) < _FEWEST_STEPS:
        return first, last, "too early to tell"
    # The factor is a little higher for few steps, which tell less of their own noise.
    if abs(last - first) <= (2 + 2 / len(values)) * _noise(series, size):
        verdict = "no clear change"
    else:
        verdict = "rising" if last > first else "falling"
    # A quarter's mean hides a collapse for long, and the first quarter hides a peak for ever.
    window = max(len(values) // 20, 4)
    means = series.rolling(window).mean()
    best = int(means.idxmin() if lower_is_better else means.idxmax())
    noise = max(_noise(series, window), _noise(series[best - window + 1 :], window))
    setback = abs(means[best] - means.iloc[-1]) > max(4 * noise, (means.max() - means.min()) / 4)
    if setback and verdict != ("rising" if lower_is_better else "falling"):
        return float(means[best]), float(means.iloc[-1]), "up from its low" if lower_is_better else "down from its peak"
    return first, last, verdict


def _noise(series: pd.Series, size: int) -> float:
    """The standard error of the gap between two means. Taken from step to step, a steady climb is no part of it."""
    return sqrt(series.diff().var() / size) + 1e-12


def summary(label: str, colour: str, config: Mapping[str, Any], metrics: Lines, evals: Lines) -> Sequence[str]:
    """HTML for each of `HEADINGS`."""

    def setting(section: str, key: str) -> str:
        values = config.get(section)
        return str(values.get(key) or "") if isinstance(values, dict) else ""

    return (
        f'<span style="color:{colour}">●</span> <b>{escape(label)}</b>',
        escape(setting("algorithm", "name")),
        escape(PurePath(setting("model", "path")).name),
        str(len(metrics)),
        # Their rewards were earned by another model.
        "on stored rollouts" if setting("data", "rollouts_path") else _training(metrics),
        _held_out(evals),
    )


def main_metric(lines: Lines, axis: str = "step") -> str | None:
    """The metric to judge a run by. Where replies went unscored, the loss is no stand-in for the reward."""
    names = ["reward", "greedy_reward"]
    if not any(line.get("unscored") for line in lines):
        names.append("loss")
    return next((name for name in names if points(lines, name, axis)), None)


def _training(metrics: Lines) -> str:
    name = main_metric(metrics)
    if not name:
        return "nothing to judge by" if metrics else ""
    values = [value for _, value in points(metrics, name)]
    first, last, verdict = trend(values, lower_is_better=name == "loss")
    if not points(metrics[-1:], name):  # A log has null for NaN, and for a step without the figure.
        verdict = "missing now"
    missing = len(metrics) - len(values)
    gaps = f"; none in {counted(missing, 'step')}" if missing else ""
    return f"{name} {number(first)} → {number(last)}, <b>{verdict}</b>{gaps}"


def _held_out(evals: Lines) -> str:
    name = main_metric(evals, "train_iter")
    if not name:
        return ""
    ends = evals if len(evals) == 1 else [evals[0], evals[-1]]
    scores = [number(line[name]) if points([line], name, "train_iter") else "none" for line in ends]
    return f"{name} {' → '.join(scores)}"
