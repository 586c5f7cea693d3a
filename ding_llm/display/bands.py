"""Curves with bands for their intervals: as SVG that follows a page's theme, and as a matplotlib figure."""

from collections.abc import Mapping, Sequence
from math import ceil, floor, log10
from typing import TYPE_CHECKING, NamedTuple

from .curves import label, scaled
from .markup import clipped, escape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#388bfd", "#f0883e", "#2ea043", "#db61a2", "#a371f7", "#39b5bf", "#d4a72c", "#8b949e")
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 420, 24, 200
_BAND_OPACITY = 0.14


class Band(NamedTuple):
    name: str
    points: Sequence[tuple[float, float, float | None, float | None]]
    """Each has its place on the axis, its value, and the ends of its interval."""
    is_level: bool = False
    """Its one point holds along the whole axis."""


class _Line(NamedTuple):
    xs: Sequence[float]
    values: Sequence[float]
    lows: Sequence[float]
    highs: Sequence[float]


def swatch(number: int) -> str:
    """A dot in the colour of the curve with that number."""
    style = f"display:inline-block;width:9px;height:9px;margin-right:6px;border-radius:5px;background:{_colour(number)}"
    return f'<span style="{style}"></span>'


def bands_html(panels: Mapping[str, Sequence[Band]], title: str) -> str:
    """A plot for each axis that `panels` names. Its legend is left to the caller, who has `swatch`."""
    plots = [_svg(bands, axis, title) for axis, bands in panels.items()]
    return f'<div class="d-plots">{"".join(plots)}</div>'


def bands_figure(panels: Mapping[str, Sequence[Band]], title: str) -> "Figure":
    """A plot for each axis that `panels` names, above one legend."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    first = next(iter(panels.values()))
    figure = Figure(figsize=(max(4.8 * len(panels), 7), 3.4 + 0.22 * len(first)), layout="constrained")
    plots = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    handles = {}
    for plot, (axis, bands) in zip(plots, panels.items(), strict=True):
        for number, line in _lines(bands).items():
            colour, is_level = _colour(number), bands[number].is_level
            style = "--" if is_level else "-" if len(line.xs) > 30 else "o-"
            (handles[number],) = plot.plot(line.xs, line.values, style, color=colour, markersize=3.5)
            if len(line.xs) > 1:
                plot.fill_between(line.xs, line.lows, line.highs, color=colour, alpha=_BAND_OPACITY, linewidth=0)
            else:
                plot.vlines(line.xs, line.lows, line.highs, color=colour, alpha=0.5)
        plot.set_xlabel(axis)
        plot.grid(alpha=0.25)
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set_ylabel(f"{title}, with 95% bands")
    plots[0].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    names = [clipped(first[number].name, 110) for number in handles]
    legend = figure.legend(handles.values(), names, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _lines(bands: Sequence[Band]) -> dict[int, _Line]:
    """The bands that have points, by their number. A point without an interval has a band of no width."""
    end = max((point[0] for band in bands for point in band.points), default=0) or 1
    lines = {}
    for number, band in enumerate(bands):
        points = [
            (x, value, value if low is None else low, value if high is None else high)
            for x, value, low, high in band.points
        ]
        if band.is_level:
            points = [(x, *points[0][1:]) for x in (0, end)]
        if points:
            lines[number] = _Line(*zip(*points, strict=True))
    return lines


def _svg(bands: Sequence[Band], axis: str, title: str) -> str:
    lines = _lines(bands)
    last = max(max(line.xs) for line in lines.values()) or 1
    low, high = min(min(line.lows) for line in lines.values()), max(max(line.highs) for line in lines.values())

    def placed(xs: Sequence[float], values: Sequence[float]) -> list[tuple[float, float]]:
        pairs = zip(xs, values, strict=True)
        return [(scaled(x, 0, last, _LEFT, _RIGHT), scaled(value, low, high, _BOTTOM, _TOP)) for x, value in pairs]

    def joined(points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)

    marks = [label(f"{title}, with 95% bands", _LEFT, _TOP - 12, "start")]
    for tick in _round_ticks(low, high):
        y = scaled(tick, low, high, _BOTTOM, _TOP)
        marks += [f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#8883"/>', label(f"{tick:g}", _LEFT - 6, y + 3, "end")]
    for tick in _round_ticks(0, last):
        marks.append(label(f"{tick:g}", scaled(tick, 0, last, _LEFT, _RIGHT), _BOTTOM + 15, "middle"))
    marks.append(label(axis, (_LEFT + _RIGHT) / 2, _BOTTOM + 30, "middle"))
    for number, line in lines.items():
        outline = joined(placed(line.xs, line.highs) + placed(line.xs, line.lows)[::-1])
        edge = f' stroke="{_colour(number)}" stroke-width="8"' if len(line.xs) == 1 else ""
        marks.append(f'<polygon points="{outline}" fill="{_colour(number)}"{edge} opacity="{_BAND_OPACITY}"/>')
    for number, line in lines.items():
        points, colour, band = placed(line.xs, line.values), _colour(number), bands[number]
        dashes = ' stroke-dasharray="5 4"' if band.is_level else ""
        marks.append(
            f'<polyline points="{joined(points)}" fill="none" stroke="{colour}" stroke-width="1.8"{dashes}>'
            f"<title>{escape(band.name)}</title></polyline>"
        )
        if len(points) <= 30 and not band.is_level:
            marks += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.4" fill="{colour}"/>' for x, y in points]
    name = escape(f"{title} over {axis}")
    return f'<svg width="440" viewBox="0 0 440 236" role="img" aria-label="{name}">{"".join(marks)}</svg>'


def _round_ticks(low: float, high: float) -> list[float]:
    """Up to 7 round values from `low` to `high`."""
    if high <= low:
        return [low]
    power = 10.0 ** floor(log10((high - low) / 6))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 6)
    return [index * spacing for index in range(ceil(low / spacing), floor(high / spacing) + 1)]
