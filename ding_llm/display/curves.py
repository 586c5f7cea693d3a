"""Small plots of metrics. They are plain SVG, so that they follow the theme and cost a step no time."""

from collections.abc import Mapping, Sequence
from math import ceil, isfinite
from numbers import Real
from typing import Any

from .markup import dim, escape, number, page

_USUAL = ("reward", "loss", "mean_completion_tokens", "kl", "grad_norm", "logprob_gap", "sampled_entropy")
_MOST_PLOTS = 6
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 282, 8, 96


def curves_html(metrics: Sequence[Mapping[str, Any]], names: Sequence[str] | None = None) -> str:
    """A plot against `step` for each of `names`, by default the usual ones, from lines like `metrics.jsonl`'s."""
    return page(plots(metrics, names))


def progress_html(
    text: str, share: float | None, metrics: Sequence[Mapping[str, Any]], names: Sequence[str] | None
) -> str:
    bar = f'<span class="d-bar"><span style="width:{share:.1%}"></span></span>' if share else ""
    return page(f"<div>{bar}{escape(text)}</div>", plots(metrics, names))


def plots(metrics: Sequence[Mapping[str, Any]], names: Sequence[str] | None = None) -> str:
    series = {name: points(metrics, name) for name in (_USUAL if names is None else names)}
    drawn = [plot(name, each) for name, each in series.items() if each or names]
    return f'<div class="d-plots">{"".join(drawn if names else drawn[:_MOST_PLOTS])}</div>'


def points(lines: Sequence[Mapping[str, Any]], name: str, axis: str = "step") -> list[tuple[float, float]]:
    found: list[tuple[Any, Any]] = [(each.get(axis), each.get(name)) for each in lines]
    return [point for point in found if all(isinstance(each, Real) and isfinite(each) for each in point)]


def plot(name: str, series: Sequence[tuple[float, float]], axis: str = "step") -> str:
    if not series:
        return f"<div><b>{escape(name)}</b> {dim('has no values yet')}</div>"
    steps, values = zip(*series, strict=True)
    first, last, low, high = min(steps), max(steps), min(values), max(values)
    placed = [
        (_scaled(x, first, last, _LEFT, _RIGHT), _scaled(y, low, high, _BOTTOM, _TOP)) for x, y in _thinned(series)
    ]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
    marks = [f'<polyline points="{line}" fill="none" stroke="#388bfd" stroke-width="1.6" stroke-linejoin="round"/>']
    marks += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.2" fill="#388bfd"/>' for x, y in placed if len(placed) <= 40]
    for value, text in _ticks(low, high).items():
        y = _scaled(value, low, high, _BOTTOM, _TOP)
        marks.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#8884"/>{_label(text, _LEFT - 6, y + 3, "end")}')
    for step, anchor in {first: "start", last: "end" if last > first else "middle"}.items():
        marks.append(_label(step, _scaled(step, first, last, _LEFT, _RIGHT), _BOTTOM + 15, anchor))
    if last > first:
        marks.append(_label(axis, (_LEFT + _RIGHT) / 2, _BOTTOM + 15, "middle"))
    return (
        f"<div><b>{escape(name)}</b> {dim(number(values[-1]))}"
        f'<svg width="290" viewBox="0 0 290 116" role="img" aria-label="{escape(name)}">{"".join(marks)}</svg></div>'
    )


def _ticks(low: float, high: float) -> dict[float, str]:
    """With as many digits as tell them apart."""
    ticks = {each: number(each) for each in (low, low / 2 + high / 2, high)}
    for digits in range(4, 8):
        if len(set(ticks.values())) < len(ticks):
            ticks = {each: f"{each:.{digits}g}" for each in ticks}
    return ticks


def _thinned(series: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The lowest and highest point in each pixel's width, so that no spike is lost."""
    size = ceil(len(series) / (_RIGHT - _LEFT))
    spans = (sorted(series[at : at + size], key=lambda each: each[1]) for at in range(0, len(series), size))
    return [point for span in spans for point in sorted({span[0], span[-1]})]


def _scaled(value: float, low: float, high: float, start: float, end: float) -> float:
    return start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)


def _label(value: Any, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(number(value))}</text>'
