"""A diagnosis, and how it is printed."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ding_llm._core.log import printable

Status: TypeAlias = Literal["ok", "info", "skip", "warn", "fail"]

_MARKS = {
    "ok": ("ok", "green"),
    "info": ("info", "dim"),
    "skip": ("?", "dim"),
    "warn": ("WARN", "bold yellow"),
    "fail": ("FAIL", "bold red"),
}
_WIDEST, _NARROW = 110, 64
_PIECE_CHARACTERS, _REPLY_CHARACTERS, _PIECES, _BREAKS = 480, 180, 8, 12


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
class Diagnosis:
    findings: Sequence[Finding]
    _summary: Sequence[str]
    _rows: Sequence[Example]
    _replies: Sequence[Example]

    @property
    def healthy(self) -> bool:
        """No finding is a failure. Some may be warnings."""
        return not self._named("fail")

    def show(self) -> None:
        """Print it, in colour where the output is a terminal."""
        console = Console()
        console.print(self, width=min(console.width, _WIDEST))

    def __repr__(self) -> str:
        Console(file=(file := io.StringIO()), width=100, color_system=None, force_jupyter=False).print(self)
        return file.getvalue()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        def text(words: str, style: str = "") -> Text:
            """`Text` reads no markup. What the terminal would obey or cannot encode is spelled out."""
            safe = printable(words).encode(options.encoding, "backslashreplace").decode(options.encoding)
            return Text(safe, style, overflow="fold")

        def section(title: str, note: str, *body: RenderableType) -> Iterator[RenderableType]:
            yield Text.assemble("\n", text(title, "bold"), "  " * bool(note), text(note, "dim"))
            yield from (Padding(each, (0, 0, 0, 2), expand=False) for each in body)

        yield from section("Trial", "", text(self._summary[0]), text(self._summary[1]))
        opens, closes = ("<<", ">>") if options.ascii_only else ("«", "»")
        for label, pieces in self._rows:
            shown = Text(overflow="fold")
            for words, trained in _ends(pieces):
                words = _one_line(words, _PIECE_CHARACTERS)
                lines = words.replace("\\n", "\\n\n", _BREAKS)  # A template's turns are easier to read one by one.
                shown += text(f"{opens}{words}{closes}", "green") if trained else text(lines)
            yield from section("What the model sees", f"{label} are trained on, marked {opens}so{closes}", shown)
        if self._replies:
            replies = _grid(2)
            for label, ((words, _),) in self._replies:
                replies.add_row(
                    text(label, "cyan"), text(_one_line(words, _REPLY_CHARACTERS)) or text("(empty)", "dim")
                )
            yield from section("Replies to that prompt", "with their rewards", replies)

        narrow = options.max_width < _NARROW
        table = _grid(2 if narrow else 3)
        for name, status, words, advice, detail in self.findings:
            mark, style = _MARKS[status]
            said = [text(words), text(detail, "red"), text(advice and f"> {advice}", "cyan")]
            title, body = text(name, "bold"), Text("\n", overflow="fold").join(filter(None, said))
            table.add_row(
                text(mark, style), *([Text("\n", overflow="fold").join([title, body])] if narrow else [title, body])
            )
        yield from section("Checks", "", table)
        yield Text.assemble("\n", self._verdict())

    def _named(self, status: Status) -> list[str]:
        return list(dict.fromkeys(each.name for each in self.findings if each.status == status))

    def _verdict(self) -> Text:
        if failed := self._named("fail"):
            return Text(f"Not healthy. Correct before a long run: {', '.join(failed)}.", "bold red")
        if warned := self._named("warn"):
            return Text(f"Healthy, but have a look at: {', '.join(warned)}.", "bold yellow")
        return Text("Healthy.", "bold green")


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
