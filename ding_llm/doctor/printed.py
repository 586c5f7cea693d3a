"""How the doctor's reports reach a terminal or a notebook."""

import io

from rich.console import Console

_WIDEST = 110


class Printed:
    """A report that rich renders through its `__rich_console__`."""

    def show(self) -> None:
        """Print it, in colour where the output is a terminal."""
        console = Console()
        console.print(self, width=min(console.width, _WIDEST))

    def __repr__(self) -> str:
        file = io.StringIO()
        Console(file=file, width=100, color_system=None, force_jupyter=False).print(self)
        return file.getvalue()
