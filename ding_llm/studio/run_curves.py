"""The curves of several runs, side by side."""

from collections.abc import Iterable, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

from ding_llm._core.log import visible
from ding_llm.display.curves import points
from ding_llm.display.markup import counted, dim, page
from ding_llm.runs.run import Run

from .plain_text import notice
from .run_summary import Lines, main_metric, setting
from .run_view import View

_HELD_OUT = "held-out "
_USUAL = (
    "reward",
    "held-out reward",
    "mean_completion_tokens",
    "groups_with_signal",
    "loss",
    "held-out loss",
    "kl",
    "logprob_gap",
    "grad_norm",
)
_ACROSS = 3
_WINDOWS = (1, 3, 5, 10, 20, 50, 100)
_MOST_SPANS = 300


class _Logs(NamedTuple):
    metrics: Lines
    evals: Lines
    config: Mapping[str, Any]


def show_curves(runs: Mapping[str, Run], colours: Mapping[str, str], view: View) -> None:
    logs = {label: _Logs(run.metrics, run.evals, run.config) for label, run in runs.items()}
    chooser, smoother = st.columns([4, 1], gap="large")
    logged = _names(logs.values())
    chosen = _chosen_curves(logs, view)
    options = [*logged, *(name for name in chosen if name not in logged)]
    chooser.multiselect("Curves", options, format_func=visible, **view.field("curves", chosen))
    window = view.number("window") if view.number("window") in _WINDOWS else 5
    window = smoother.select_slider("Steps to average over", _WINDOWS, **view.field("window", window))
    names = [name for name in chosen if name in logged]
    for start in range(0, len(names), _ACROSS):
        for name, cell in zip(names[start : start + _ACROSS], st.columns(_ACROSS), strict=False):
            with cell:
                _show_curve(name, logs, colours, window)
    if absent := [name for name in chosen if name not in logged]:
        st.html(page(dim(f"These runs have no values of {', '.join(absent)}.")))


def _chosen_curves(logs: Mapping[str, _Logs], view: View) -> list[str]:
    """At first the usual curves. A run that joins brings the one that it is judged by, such as the loss of SFT."""
    judged_by = {label: name for label, log in logs.items() if (name := _judged_by(log))}
    seen = st.session_state.get("runs_with_curves", set(judged_by.items()))
    st.session_state["runs_with_curves"] = set(judged_by.items())
    if "curves" in view:
        brought = [name for label, name in judged_by.items() if (label, name) not in seen]
        chosen = list(dict.fromkeys([*view.texts("curves"), *brought]))
    else:
        logged = _names(logs.values())
        # An evaluator in a process of its own reports some steps late.
        awaited = [_HELD_OUT + judged_by[label] for label in judged_by if _awaits_evaluation(logs[label])]
        usual = dict.fromkeys([*_USUAL[:2], *judged_by.values(), *_USUAL])
        chosen = [name for name in usual if name in logged or name in awaited][:_ACROSS]
        chosen = list(dict.fromkeys([*chosen, *judged_by.values()]))
    if "curves" in view or any(log.metrics for log in logs.values()):
        view.set("curves", chosen)
    return chosen


def _judged_by(log: _Logs) -> str | None:
    if log.metrics:
        return main_metric(log.metrics)
    name = main_metric(log.evals, "train_iter")
    return name and _HELD_OUT + name


def _awaits_evaluation(log: _Logs) -> bool:
    return not log.evals and bool(setting(log.config, "eval", "path") or setting(log.config, "eval", "sets"))


def _show_curve(name: str, logs: Mapping[str, _Logs], colours: Mapping[str, str], window: int) -> None:
    """Draw one metric of all runs. An evaluation's is not averaged."""
    held_out = name.startswith(_HELD_OUT)
    key = name.removeprefix(_HELD_OUT)
    frames = []
    missing = 0
    for label, log in logs.items():
        lines = [line for line in (log.evals if held_out else log.metrics) if key in line]
        series = points(lines, key, "train_iter" if held_out else "step")
        if series:
            frames.append(_frame(label, series, 1 if held_out else window))
            missing += len(lines) - len(series)
    title = visible(name) + (f" ({counted(missing, 'value')} missing)" if missing else "")
    if frames:
        chart = _chart(title, "optimizer step" if held_out else "step", colours)
        st.vega_lite_chart(pd.concat(frames, ignore_index=True), chart, width="stretch", height=250)
    else:
        notice("warning", f"{title} has no finite value.")


def _names(logs: Iterable[_Logs]) -> list[str]:
    """The metrics that any run has logged as numbers, the usual ones first."""
    found = {
        prefix + name
        for log in logs
        for prefix, lines in (("", log.metrics), (_HELD_OUT, log.evals))
        for line in lines
        for name, value in line.items()
        if isinstance(value, int | float)
    } - {"step", f"{_HELD_OUT}train_iter"}
    return [name for name in _USUAL if name in found] + sorted(found - set(_USUAL))


def _frame(label: str, series: Sequence[tuple[float, float]], window: int) -> pd.DataFrame:
    frame = pd.DataFrame(series, columns=["step", "value"], dtype=float).assign(run=label)
    frame["average"] = frame["value"].rolling(window, min_periods=1).mean()
    # Of a long run, the ends and the extremes of each span are drawn, so that no spike is lost.
    spans = frame["value"].groupby(frame.index // ceil(len(frame) / _MOST_SPANS))
    return frame.loc[sorted({0, len(frame) - 1, *spans.idxmin(), *spans.idxmax()})]


def _chart(title: str, axis: str, colours: Mapping[str, str]) -> dict[str, Any]:
    """A Vega-Lite spec. Names go only into the data and the title, as a field would be read as an expression."""

    def height(field: str) -> dict[str, Any]:
        looks = {"title": None, "scale": {"zero": False}, "axis": {"format": ".6~g"}}
        return {"y": {"field": field, "type": "quantitative", **looks}}

    steps = {"tickMinStep": 1, "format": "d", "titlePadding": 4}
    scale = {"domain": list(colours), "range": list(colours.values())}
    tips = [{"field": "run"}, {"field": "step"}, *({"field": name, "format": ".4~g"} for name in ("value", "average"))]
    return {
        "title": {"text": title, "fontSize": 14, "offset": 6},
        "padding": {"top": 6, "bottom": 6},
        "encoding": {
            "x": {"field": "step", "type": "quantitative", "title": axis, "axis": steps},
            "color": {"field": "run", "type": "nominal", "scale": scale, "legend": None},
        },
        "layer": [
            {"mark": {"type": "line", "opacity": 0.25, "strokeWidth": 1}, "encoding": height("value")},
            {"mark": {"type": "line", "strokeWidth": 2}, "encoding": height("average")},
            {
                "mark": {"type": "circle", "size": 20, "stroke": "transparent", "strokeWidth": 10},
                "encoding": height("average") | {"tooltip": tips},
            },
        ],
    }
