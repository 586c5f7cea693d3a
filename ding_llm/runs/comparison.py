"""The result of `compare`, which shows itself as text, as HTML and as a plot."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from ding_llm._core.log import printable
from ding_llm.display.bands import Band, bands_figure, bands_html, swatch
from ding_llm.display.markup import clipped, code, counted, details, dim, escape, page
from ding_llm.errors import InputError
from ding_llm.scrub import scrub

from .findings import Difference, Flip, Setting
from .verdicts import decimals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PAIRS = 6
_MOST_FLIPS_IN_HTML = 50
_WIDTH = 110
_CELL = 'style="padding:3px 16px 3px 0;text-align:left;vertical-align:top;border:0;border-top:1px solid #8883"'
_MARKS = {"better": "d-up", "worse": "d-down", "undecided": "", "incomparable": "d-flag"}


@dataclass(frozen=True, repr=False)
class Comparison:
    metric: str
    """`reward`, or `loss`, of which less is better."""
    problems: int
    """How many held-out problems, or rows, the scores are of."""
    settings: list[Setting]
    differences: list[Difference]
    notes: list[str]
    """What was left out or is missing, in words."""

    def text(self, flips: int = 3, all_pairs: bool = False) -> str:
        """The table, the verdicts, and that many flipped problems of each pair in each direction."""
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        blocks = [self._title(), "\n".join(table)]
        shown = self.differences if all_pairs else self._main_differences()
        if shown:
            verdicts = [_wrapped(difference.text) for difference in shown]
            blocks.append("\n".join([_wrapped(self._verdicts_title(shown)), *verdicts]))
        blocks += [_flips_text(difference, flips) for difference in shown if difference.flips and flips]
        if self.notes:
            blocks.append("\n".join(["Notes:", *(_wrapped(f"- {note}") for note in self.notes)]))
        return printable("\n\n".join(blocks))

    def plot(self) -> "Figure":
        """A matplotlib figure of the scores with their bands, over steps and over the time of training."""
        return bands_figure(self._panels(), f"held-out {self.metric}")

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Write `plot()` in the format that the name ends in, such as .png, .svg or .pdf."""
        path, figure = Path(path).expanduser(), self.plot()
        if path.suffix.lower().removeprefix(".") not in figure.canvas.get_supported_filetypes():
            raise InputError(f"Cannot tell the format of the plot {path}. End its name in .png, .svg or .pdf.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise InputError(f"Cannot write the plot to {path}: {error.strerror}. Choose another place.") from None

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        header, *rows = [[_safe(cell) for cell in row] for row in self._rows()]
        for number, row in enumerate(rows):
            row[0] = f'<b style="white-space:nowrap">{swatch(number)}{row[0]}</b>'
        shown = self._main_differences()
        others = [difference for difference in self.differences if difference not in shown]
        return page(
            f"<div><b>{escape(self._title())}</b></div>",
            _table(header, rows),
            bands_html(self._panels(), f"held-out {self.metric}"),
            f'<div class="d-card"><div class="d-head">{escape(self._verdicts_title(shown))}</div>' if shown else "",
            *map(_difference_html, shown),
            "</div>" if shown else "",
            details("the other pairs", "".join(map(_difference_html, others))) if others else "",
            *(f"<div>{dim(scrub(note))}</div>" for note in self.notes),
        )

    def _title(self) -> str:
        if self.metric == "loss":
            return f"Held-out loss on {counted(self.problems, 'row')} (less is better)"
        return f"Held-out reward on {counted(self.problems, 'problem')}"

    def _rows(self) -> list[list[str]]:
        digits = decimals(*(setting.score for setting in self.settings))
        sets = list(dict.fromkeys(name for setting in self.settings for name in setting.set_scores))
        rows = [["", "setting", "seeds", "steps", self.metric, "95% interval", *sets, "each seed"]]
        for setting in self.settings:
            value, low, high = setting.score
            steps = " to ".join(map(str, sorted({min(setting.steps), max(setting.steps)})))
            rows.append(
                [
                    setting.name,
                    _one_line(setting.label),
                    *([str(len(setting.seeds)), steps] if setting.seeds else ["-", "-"]),
                    f"{value:.{digits}f}",
                    "unknown" if low is None else f"{low:.{digits}f} to {high:.{digits}f}",
                    *(f"{setting.set_scores[name]:.{digits}f}" if name in setting.set_scores else "" for name in sets),
                    " ".join(f"{score:.{digits}f}" for score in setting.run_scores) if setting.seeds else "",
                ]
            )
        return rows

    def _main_differences(self) -> list[Difference]:
        """All of them, or where they are many, those of the setting with the best score."""
        if len(self.differences) <= max(_MOST_PAIRS, len(self.settings) - 1):
            return self.differences
        best = (max if self.metric == "reward" else min)(self.settings, key=lambda setting: setting.score.value)
        return [difference for difference in self.differences if best in (difference.setting, difference.other)]

    def _verdicts_title(self, shown: Sequence[Difference]) -> str:
        count = sum(difference.estimate is not None for difference in self.differences)
        subject = "Verdicts" if len(shown) == len(self.differences) else "Verdicts on the best score"
        if count > 1:
            return f"{subject}, with 95% intervals that allow for {count} comparisons:"
        return f"{subject}, with 95% intervals:" if count else f"{subject}:"

    def _panels(self) -> dict[str, list[Band]]:
        """The curves by the name of their axis."""
        longest = max(point.seconds or 0 for setting in self.settings for point in setting.curve)
        unit, seconds = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 600 else ("seconds", 1)
        by_step, by_time = [], []
        for setting in self.settings:
            label, is_level = printable(f"{setting.name}  {_one_line(setting.label)}"), not setting.seeds
            by_step.append(Band(label, [(point.step, *point.score) for point in setting.curve], is_level))
            timed = [point for point in setting.curve if point.seconds is not None or is_level]
            by_time.append(Band(label, [((point.seconds or 0) / seconds, *point.score) for point in timed], is_level))
        return {"optimizer steps": by_step} | ({f"{unit} of training": by_time} if longest else {})


def _wrapped(text: str) -> str:
    return fill(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _safe(text: str) -> str:
    return escape(scrub(text))


def _by_direction(difference: Difference) -> tuple[list[Flip], list[Flip], str]:
    """The problems that the first setting gained, those that it lost, and their counts in words."""
    gained = [flip for flip in difference.flips if flip.reward > flip.other_reward]
    lost = [flip for flip in difference.flips if flip.reward < flip.other_reward]
    names = f"from {difference.other.name} to {difference.setting.name}"
    return gained, lost, f"Flipped {names}: {counted(len(gained), 'problem')} gained, {len(lost)} lost"


def _prompt(flip: Flip) -> str:
    return f"[{flip.eval_set}] {flip.prompt}" if flip.eval_set else flip.prompt


def _flips_text(difference: Difference, limit: int) -> str:
    gained, lost, title = _by_direction(difference)
    lines = [title]
    for flip in [*gained[:limit], *lost[:limit]]:
        answer = "" if flip.answer is None else f" (answer: {_one_line(flip.answer)})"
        lines.append(f"  {flip.other_reward:.2f} -> {flip.reward:.2f}  {_one_line(_prompt(flip))}{answer}")
        lines.append(f"{'':16}{flip.other_reply!r} -> {flip.reply!r}")
    return "\n".join(lines)


def _difference_html(difference: Difference) -> str:
    body = _safe(difference.text)
    if difference.flips:
        gained, lost, title = _by_direction(difference)
        ours, theirs = difference.setting.name, difference.other.name
        rows = [
            [
                code(scrub(_prompt(flip))),
                code(scrub(clipped(flip.answer or "", 40))),
                f"<b>{flip.other_reward:.2f}</b> {code(scrub(flip.other_reply))}",
                f"<b>{flip.reward:.2f}</b> {code(scrub(flip.reply))}",
            ]
            for flip in [*gained[:_MOST_FLIPS_IN_HTML], *lost[:_MOST_FLIPS_IN_HTML]]
        ]
        header = ["problem", "answer", f"{theirs}: reward, reply", f"{ours}: reward, reply"]
        rest = len(difference.flips) - len(rows)
        body += details(title, _table(header, rows) + (dim(f"and {rest} more") if rest else ""))
    mark = f'<span class="d-score {_MARKS[difference.verdict]}" style="flex-basis:96px">{difference.verdict}</span>'
    return f'<div class="d-row">{mark}<div class="d-body">{body}</div></div>'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table of cells that are HTML already."""
    head = [f'<span class="d-dim">{cell}</span>' for cell in header]
    lines = ["".join(f"<td {_CELL}>{cell}</td>" for cell in row) for row in [head, *rows]]
    body = "".join(f'<tr style="background:none">{line}</tr>' for line in lines)
    style = "border-collapse:collapse;table-layout:auto;margin:6px 0;font:inherit;color:inherit"
    return f'<table style="{style}">{body}</table>'
