"""Small plots of metrics. They are plain SVG, so that they follow the theme and cost a step no time."""

from collections.abc import Mapping, Sequence
from math import ceil, isfinite
from numbers import Real
from operator import itemgetter
from typing import Any

from .markup import dim, escape, number, page

_USUAL = ("reward", "loss", "mean_completion_tokens", "kl", "grad_norm", "logprob_gap", "sampled_entropy")
_MOST_PLOTS = 6
_MOST_DOTS = 40
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 282, 8, 96


def curves_html(metrics: Sequence[Mapping[str, Any]], names: Sequence[str] | None = None) -> str:
    """A plot against `step` for each of `names`, by default the usual ones, from lines like `metrics.jsonl`'s."""
    return page(plots(metrics, names))


def progress_html(
    text: str, share: float | None, metrics: Sequence[Mapping[str, Any]], names: Sequence[str] | None
) -> str:
    """A bar that is `share` full, with its text, above the plots."""
    bar = f'<span class="d-bar"><span style="width:{share:.1%}"></span></span>' if share else ""
    return page(f"<div>{bar}{escape(text)}</div>", plots(metrics, names))


def plots(metrics: Sequence[Mapping[str, Any]], names: Sequence[str] | None = None) -> str:
    """A plot for each of `names`; by default, for the first few of the usual metrics that have values."""
    series = {name: points(metrics, name) for name in (_USUAL if names is None else names)}
    if names is None:
        names = [name for name in series if series[name]][:_MOST_PLOTS]
    drawn = [plot(name, series[name]) for name in dict.fromkeys(names)]
    return f'<div class="d-plots">{"".join(drawn)}</div>'


def points(lines: Sequence[Mapping[str, Any]], name: str, axis: str = "step") -> list[tuple[float, float]]:
    """The pairs of `axis` and `name`, from the lines where both are finite numbers."""
    found: list[tuple[Any, Any]] = [(line.get(axis), line.get(name)) for line in lines]
    return [point for point in found if all(isinstance(value, Real) and isfinite(value) for value in point)]


def plot(name: str, series: Sequence[tuple[float, float]], axis: str = "step") -> str:
    """One titled line chart."""
    if not series:
        return f"<div><b>{escape(name)}</b> {dim('has no values yet')}</div>"
    steps, values = zip(*series, strict=True)
    first, last = min(steps), max(steps)
    low, high = min(values), max(values)
    placed = [(scaled(x, first, last, _LEFT, _RIGHT), scaled(y, low, high, _BOTTOM, _TOP)) for x, y in _thinned(series)]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
    marks = [f'<polyline points="{line}" fill="none" stroke="#388bfd" stroke-width="1.6" stroke-linejoin="round"/>']
    if len(placed) <= _MOST_DOTS:
        marks += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.2" fill="#388bfd"/>' for x, y in placed]
    for value, text in _ticks(low, high).items():
        y = scaled(value, low, high, _BOTTOM, _TOP)
        marks.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#8884"/>{label(text, _LEFT - 6, y + 3, "end")}')
    middle, below = (_LEFT + _RIGHT) / 2, _BOTTOM + 15
    if last > first:
        marks += [label(first, _LEFT, below, "start"), label(last, _RIGHT, below, "end")]
        marks.append(label(axis, middle, below, "middle"))
    else:
        marks.append(label(first, middle, below, "middle"))
    return (
        f"<div><b>{escape(name)}</b> {dim(number(values[-1]))}"
        f'<svg width="290" viewBox="0 0 290 116" role="img" aria-label="{escape(name)}">{"".join(marks)}</svg></div>'
    )


def _ticks(low: float, high: float) -> dict[float, str]:
    """The labels of the lowest, middle and highest value, with as many digits as tell them apart."""
    ticks = {value: number(value) for value in (low, low / 2 + high / 2, high)}
    for digits in range(4, 8):
        if len(set(ticks.values())) < len(ticks):
            ticks = {value: f"{value:.{digits}g}" for value in ticks}
    return ticks


def _thinned(series: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The lowest and highest point in each pixel's width, so that no spike is lost."""
    size = ceil(len(series) / (_RIGHT - _LEFT))
    spans = (sorted(series[start : start + size], key=itemgetter(1)) for start in range(0, len(series), size))
    return [point for span in spans for point in sorted({span[0], span[-1]})]


def scaled(value: float, low: float, high: float, start: float, end: float) -> float:
    return start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)


def label(value: Any, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(number(value))}</text>'
