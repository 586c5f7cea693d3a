"""Is it learning? A line on each run."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import sqrt
from pathlib import PurePath
from typing import Any

import pandas as pd

from ding_llm.display.curves import points
from ding_llm.display.markup import counted, details, escape, number
from ding_llm.runs import Run

_HEADINGS = ("Run", "State", "Steps", "Settings", "Training", "Held out")
_FEWEST_STEPS = 8
_MOST_SETTINGS = 6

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


def summary_table(
    runs: Mapping[str, Run], colours: Mapping[str, str], differing: Mapping[str, Mapping[str, str]]
) -> str:
    """A line on each run, with the settings in which the runs differ."""
    lines = ["".join(f'<th class="whole">{heading}</th>' for heading in _HEADINGS)]
    for label, run in runs.items():
        config, settings = run.config, differing.get(label, {})
        kind = [setting(config, "algorithm", "name"), PurePath(setting(config, "model", "path")).name]
        training, held_out = results(config, run.metrics, run.evals)
        lines.append(
            f'<td><span style="color:{colours[label]}">●</span>&nbsp;<b>{escape(label)}</b></td>'
            f'<td class="whole">{_state(run)}</td><td class="whole">{escape(run.progress)}</td>'
            f"<td>{_settings(', '.join(filter(None, kind)), settings)}</td><td>{training}</td><td>{held_out}</td>"
        )
    return f'<table class="summary">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def results(config: Mapping[str, Any], metrics: Lines, evals: Lines) -> tuple[str, str]:
    """HTML that says how training went, and how the evaluations did."""
    # The rewards of stored rollouts were earned by another model.
    training = "on stored rollouts" if setting(config, "data", "rollouts_path") else _training(metrics)
    return training, _held_out(evals)


def setting(config: Mapping[str, Any], section: str, key: str) -> str:
    values = config.get(section)
    return str(values.get(key) or "") if isinstance(values, dict) else ""


def _state(run: Run) -> str:
    state = run.status.state
    if state != "unknown":
        return f'<span class="{state}">{state}</span>'
    with suppress(OSError, ValueError):
        written = max(file.stat().st_mtime for file in run.folder.glob("*.jsonl"))
        return f"last wrote {time.strftime('%Y-%m-%d %H:%M', time.localtime(written))}"
    return ""


def _settings(kind: str, settings: Mapping[str, str]) -> str:
    pairs = [f'<span class="setting">{escape(key)}=<b>{escape(value)}</b></span>' for key, value in settings.items()]
    rest = pairs[_MOST_SETTINGS:]
    folded = details(f"and {len(rest)} more", " ".join(rest)) if rest else ""
    return " ".join([escape(kind), *pairs[:_MOST_SETTINGS], folded])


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
    names = [name for name in ("reward", "greedy_reward") if points(evals, name, "train_iter")]
    if not names and (main := main_metric(evals, "train_iter")):
        names = [main]
    ends = evals if len(evals) < 2 else [evals[0], evals[-1]]
    texts = []
    for name in names:
        scores = [number(line[name]) if points([line], name, "train_iter") else "none" for line in ends]
        texts.append(f"{name.replace('_', ' ')} {' → '.join(scores)}")
    return "; ".join(texts)
