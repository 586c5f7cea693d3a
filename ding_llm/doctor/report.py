"""A diagnosis, and how it is printed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ding_llm._core.log import printable

from .printed import Printed

Status: TypeAlias = Literal["ok", "info", "skip", "warn", "fail"]

_MARKS = {
    "ok": ("ok", "green"),
    "info": ("info", "dim"),
    "skip": ("?", "dim"),
    "warn": ("WARN", "bold yellow"),
    "fail": ("FAIL", "bold red"),
}
_NARROW = 64
_PIECE_CHARACTERS = 480
_REPLY_CHARACTERS = 180
_PIECES = 8
_MOST_BREAKS = 12


class Finding(NamedTuple):
    name: str
    status: Status
    """`info` is a figure without a verdict, and `skip` a check that could not tell."""
    text: str
    advice: str = ""
    detail: str = ""
    """An exception, and where it was raised."""


class Example(NamedTuple):
    label: str
    pieces: list[tuple[str, bool]]
    """Text, and whether it is trained on."""


@dataclass(frozen=True, repr=False)
class Diagnosis(Printed):
    findings: Sequence[Finding]
    _summary: Sequence[str]
    _rows: Sequence[Example]
    _replies: Sequence[Example]

    @property
    def healthy(self) -> bool:
        """No finding is a failure. Some may be warnings."""
        return not self._named("fail")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        layout = _Layout(options)
        yield from layout.section("Trial", "", *map(layout.text, self._summary))
        for row in self._rows:
            yield from layout.row(row)
        if self._replies:
            yield from layout.replies(self._replies)
        yield from layout.findings(self.findings)
        yield Text.assemble("\n", self._verdict())

    def _named(self, status: Status) -> list[str]:
        return list(dict.fromkeys(finding.name for finding in self.findings if finding.status == status))

    def _verdict(self) -> Text:
        if failed := self._named("fail"):
            return Text(f"Not healthy. Correct before a long run: {', '.join(failed)}.", "bold red")
        if warned := self._named("warn"):
            return Text(f"Healthy, but have a look at: {', '.join(warned)}.", "bold yellow")
        return Text("Healthy.", "bold green")


@dataclass
class _Layout:
    """The sections of a report, for the width and the encoding of one console."""

    options: ConsoleOptions

    def text(self, words: str, style: str = "") -> Text:
        """The words, with no markup read in them. What the terminal would obey or cannot encode is spelled out."""
        encoding = self.options.encoding
        safe = printable(words).encode(encoding, "backslashreplace").decode(encoding)
        return Text(safe, style, overflow="fold")

    def section(self, title: str, note: str, *body: RenderableType) -> Iterator[RenderableType]:
        yield Text.assemble("\n", self.text(title, "bold"), "  " if note else "", self.text(note, "dim"))
        for part in body:
            yield Padding(part, (0, 0, 0, 2), expand=False)

    def row(self, row: Example) -> Iterator[RenderableType]:
        opens, closes = ("<<", ">>") if self.options.ascii_only else ("«", "»")
        shown = Text(overflow="fold")
        for words, trained in _ends(row.pieces):
            words = _one_line(words, _PIECE_CHARACTERS)
            if trained:
                shown += self.text(f"{opens}{words}{closes}", "green")
            else:  # A template's turns are easier to read one by one.
                shown += self.text(words.replace("\\n", "\\n\n", _MOST_BREAKS))
        return self.section("What the model sees", f"{row.label} are trained on, marked {opens}so{closes}", shown)

    def replies(self, replies: Sequence[Example]) -> Iterator[RenderableType]:
        table = _grid(2)
        for reply in replies:
            words, _ = reply.pieces[0]
            shown = self.text(_one_line(words, _REPLY_CHARACTERS)) if words else self.text("(empty)", "dim")
            table.add_row(self.text(reply.label, "cyan"), shown)
        return self.section("Replies to that prompt", "with their rewards", table)

    def findings(self, findings: Sequence[Finding]) -> Iterator[RenderableType]:
        narrow = self.options.max_width < _NARROW
        newline = Text("\n", overflow="fold")
        table = _grid(2 if narrow else 3)
        for finding in findings:
            mark = self.text(*_MARKS[finding.status])
            title = self.text(finding.name, "bold")
            advice = f"> {finding.advice}" if finding.advice else ""
            lines = [self.text(finding.text), self.text(finding.detail, "red"), self.text(advice, "cyan")]
            body = newline.join(filter(None, lines))
            if narrow:
                table.add_row(mark, newline.join([title, body]))
            else:
                table.add_row(mark, title, body)
        return self.section("Checks", "", table)


def _grid(columns: int) -> Table:
    table = Table.grid(padding=(0, 2))
    for _ in range(columns - 1):
        table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _ends(pieces: list[tuple[str, bool]]) -> list[tuple[str, bool]]:
    """A long episode's first and last turns."""
    if len(pieces) <= _PIECES:
        return pieces
    return [*pieces[: _PIECES - 2], (f" [... {(len(pieces) - _PIECES) // 2} more turns ...] ", False), *pieces[-2:]]


def _one_line(words: str, most: int) -> str:
    """Both ends of a long text, where templates and answers are."""
    if len(words) > most + 40:
        words = f"{words[: most // 2]} [... {len(words) - most} characters ...] {words[-most // 2 :]}"
    return re.sub(r"[\n\t\u2028\u2029]", lambda found: ascii(found[0])[1:-1], words)
