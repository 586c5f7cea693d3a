"""Live curves in a cell's output."""

import time
from collections.abc import Sequence
from math import inf
from typing import Any

from ding_llm.display.curves import progress_html

_REDRAW_S = 0.5


class LiveCurves:
    """One output of a cell, which is replaced in place. That needs no widgets."""

    def __init__(self, history: list[dict[str, float]], names: Sequence[str] | None) -> None:
        self._history = history
        self._names = names
        self._text = ""
        self._fraction_done: float | None = None
        self._handle: Any = None
        self._next_draw = -inf

    def show(self, text: str, fraction_done: float | None) -> None:
        self._text = text
        self._fraction_done = fraction_done
        began = time.perf_counter()
        if began >= self._next_draw:
            self._draw()
            # A long run's curves take longer to draw, and must not slow its steps.
            self._next_draw = began + max(_REDRAW_S, 50 * (time.perf_counter() - began))

    def close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        html = progress_html(self._text, self._fraction_done, self._history, self._names)
        output = {"text/plain": self._text, "text/html": html}
        if self._handle is None:
            self._handle = display(output, raw=True, display_id=True)
        else:
            self._handle.update(output, raw=True)
