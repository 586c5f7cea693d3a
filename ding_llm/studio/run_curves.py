"""The curves of several runs, side by side under a line on each."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

from ding_llm._core.log import visible
from ding_llm.display.curves import points
from ding_llm.display.markup import counted
from ding_llm.runs.run import Run

from .plain_text import notice
from .run_summary import HEADINGS, Lines, main_metric, summary

_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#db2777", "#ca8a04", "#64748b")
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
_MOST_SPANS = 300


class _Logs(NamedTuple):
    metrics: Lines
    evals: Lines


def show_curves(runs: Mapping[str, Run]) -> None:
    logs = {label: _Logs(run.metrics, run.evals) for label, run in runs.items()}
    colours = {label: _COLOURS[place % len(_COLOURS)] for place, label in enumerate(runs)}
    rows = [_row("td", summary(label, colours[label], run.config, *logs[label])) for label, run in runs.items()]
    st.html(f'<table class="summary">{_row("th", HEADINGS)}{"".join(rows)}</table>')

    chooser, smoother = st.columns([4, 1], gap="large")
    names = _choose_metrics(chooser, list(logs.values()))
    window = smoother.select_slider("Steps to average over", [1, 3, 5, 10, 20, 50, 100], 5, key="window")
    for start in range(0, len(names), _ACROSS):
        for name, cell in zip(names[start : start + _ACROSS], st.columns(_ACROSS), strict=False):
            with cell:
                _show_curve(name, logs, colours, window)


def _choose_metrics(place: Any, logs: Sequence[_Logs]) -> list[str]:
    """Draw the chooser of curves. Until the user chooses, it holds the first of the usual ones that are logged."""
    state = st.session_state
    names = _names(logs)
    usual = dict.fromkeys([*_USUAL[:2], *(main_metric(log.metrics) for log in logs), *_USUAL])
    wanted = state.get("chosen_metrics", [name for name in usual if name in names][:_ACROSS])
    state["metrics"] = [name for name in wanted if name in names]
    place.multiselect(
        "Curves",
        names,
        key="metrics",
        format_func=visible,
        on_change=lambda: state.update(chosen_metrics=state.metrics),
    )
    return list(state["metrics"])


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


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"


def _names(logs: Sequence[_Logs]) -> list[str]:
    """The metrics that any run has logged as numbers, the usual ones first."""
    found = {
        prefix + name
        for metrics, evals in logs
        for prefix, lines in (("", metrics), (_HELD_OUT, evals))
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
                "mark": {"type": "circle", "size": 12, "stroke": "transparent", "strokeWidth": 10},
                "encoding": height("average") | {"tooltip": tips},
            },
        ],
    }
