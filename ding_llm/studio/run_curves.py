"""The curves of several runs, side by side under a line on each."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import pandas as pd
import streamlit as st

from ding_llm._core.log import visible
from ding_llm.display.curves import points
from ding_llm.display.markup import counted
from ding_llm.runs.run import Run

from .plain_text import notice
from .run_summary import HEADINGS, Lines, figure, summary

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
_ACROSS, _MOST_SPANS = 3, 300


def show_curves(runs: Mapping[str, Run]) -> None:
    logs = {label: (run.metrics, run.evals) for label, run in runs.items()}
    colours = {label: _COLOURS[place % len(_COLOURS)] for place, label in enumerate(runs)}
    rows = [_row("td", summary(label, colours[label], run.config, *logs[label])) for label, run in runs.items()]
    st.html(f'<table class="summary">{_row("th", HEADINGS)}{"".join(rows)}</table>')

    state, names = st.session_state, _names(list(logs.values()))
    chooser, smoother = st.columns([4, 1], gap="large")
    usual = dict.fromkeys([*_USUAL[:2], *(figure(metrics) for metrics, _ in logs.values()), *_USUAL])
    chosen = state.get("chosen_metrics", [each for each in usual if each in names][:_ACROSS])
    state["metrics"] = [each for each in chosen if each in names]
    chooser.multiselect(
        "Curves",
        names,
        key="metrics",
        format_func=visible,
        on_change=lambda: state.update(chosen_metrics=state.metrics),
    )
    window = smoother.select_slider("Steps to average over", [1, 3, 5, 10, 20, 50, 100], 5, key="window")
    cells: list[Any] = []
    for name in state["metrics"]:
        cells = cells or list(st.columns(_ACROSS))
        held_out = name.startswith(_HELD_OUT)
        key, axis = name.removeprefix(_HELD_OUT), "train_iter" if held_out else "step"
        logged = {label: [each for each in both[held_out] if key in each] for label, both in logs.items()}
        series = {label: points(lines, key, axis) for label, lines in logged.items()}
        lost = sum(len(logged[label]) - len(each) for label, each in series.items() if each)
        title = visible(name) + (f" ({counted(lost, 'value')} missing)" if lost else "")
        frames = [_frame(label, each, 1 if held_out else window) for label, each in series.items() if each]
        if frames:
            chart = _chart(title, "optimizer step" if held_out else "step", colours)
            cells.pop(0).vega_lite_chart(pd.concat(frames, ignore_index=True), chart, width="stretch", height=250)
        else:
            with cells.pop(0):
                notice("warning", f"{title} has no finite value.")


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{each}</{tag}>' for each in cells)}</tr>"


def _names(logs: Sequence[tuple[Lines, Lines]]) -> list[str]:
    found = {
        prefix + name
        for metrics, evals in logs
        for prefix, lines in (("", metrics), (_HELD_OUT, evals))
        for line in lines
        for name, value in line.items()
        if isinstance(value, int | float)
    } - {"step", f"{_HELD_OUT}train_iter"}
    return [each for each in _USUAL if each in found] + sorted(found - set(_USUAL))


def _frame(label: str, series: Sequence[tuple[float, float]], window: int) -> pd.DataFrame:
    frame = pd.DataFrame(series, columns=["step", "value"], dtype=float).assign(run=label)
    frame["average"] = frame["value"].rolling(window, min_periods=1).mean()
    # Of a long run, the ends and the extremes of each span are drawn, so that no spike is lost.
    spans = frame["value"].groupby(frame.index // ceil(len(frame) / _MOST_SPANS))
    return frame.loc[sorted({0, len(frame) - 1, *spans.idxmin(), *spans.idxmax()})]


def _chart(title: str, axis: str, colours: Mapping[str, str]) -> dict[str, Any]:
    """Names go into the data and the title alone. As a field, a name would be read as a path or an expression."""

    def height(field: str) -> dict[str, Any]:
        looks = {"title": None, "scale": {"zero": False}, "axis": {"format": ".6~g"}}
        return {"y": {"field": field, "type": "quantitative", **looks}}

    steps = {"tickMinStep": 1, "format": "d", "titlePadding": 4}
    scale = {"domain": list(colours), "range": list(colours.values())}
    tips = [{"field": "run"}, {"field": "step"}, *({"field": each, "format": ".4~g"} for each in ("value", "average"))]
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
