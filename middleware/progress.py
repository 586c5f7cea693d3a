"""Shows how a run is going."""

import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf
from statistics import median
from typing import Any

from tqdm import tqdm

from ding_llm._core.kernel import in_kernel
from ding_llm._core.log import logger
from ding_llm.display.curves import progress_html
from ding_llm.framework import Middleware, Role, task

from .metrics import is_number, step_metrics, to_number

_SHOWN = {"reward": ".3f", "loss": ".3f", "kl": ".2g", "logprob_gap": ".1e", "truncated": ".0f"}
_REDRAW_S = 0.5


class progress_bar(Middleware):
    """A bar with the reward and the time left. Where the output is a file, it logs one line per step instead.

    `total` is the number of steps; by default, `max_step` of `task.run`.
    In a notebook it also plots the whole run so far: the metrics named in `curves`, by default the usual ones.
    """

    roles = (Role.LEARNER,)
    writes = ()

    def __init__(self, total: int | None = None, curves: Sequence[str] | None = None) -> None:
        self._total, self._curves = total, [curves] if isinstance(curves, str) else curves
        self._bar: Any = None
        self._done = 0
        self._seconds: deque[float] = deque(maxlen=9)
        self._history: list[dict[str, float]] = []
        self._output: _LiveOutput | None = None

    def __call__(self, ctx: Any) -> Iterator[None]:
        total = self._total or task.max_step
        yield
        self._done = max(self._done, task.progress.steps) + 1
        self._seconds.append(task.iteration_seconds)
        total = total and max(total, self._done)
        metrics = step_metrics(ctx)
        parts = [f"{name} {metrics[name]:{form}}" for name, form in _SHOWN.items() if metrics.get(name) is not None]
        if total:
            # The median, so that a step which loaded, evaluated or saved does not skew it.
            parts.insert(0, f"{tqdm.format_interval(median(self._seconds) * max(total - self._done, 0))} left")
        if in_kernel():
            step, share = ctx.total_step + 1, total and self._done / total
            self._record(step, metrics | {"train_iter": ctx.train_iter, "step_time": self._seconds[-1]})
            self._output = self._output or _LiveOutput(self._history, self._curves)
            self._output.show(
                f"Step {step}{f'/{step + total - self._done}' if total else ''}: {', '.join(parts)}", share
            )
            return
        text = f"Step {self._done}{f'/{total}' if total else ''}: {', '.join(parts)}"
        if not sys.stderr.isatty():
            logger.info("%s", text)
            return
        if self._bar is None:
            self._bar = tqdm(total=total, dynamic_ncols=True, bar_format="{bar:12} {desc}")
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    @contextmanager
    def around_run(self, ctx: Any) -> Iterator[None]:
        try:
            yield
        finally:
            if in_kernel():  # The next run is in another cell, also after an interrupt.
                self.close()

    def on_finish(self, ctx: Any) -> None:
        self.close()

    def close(self) -> None:
        for each in (self._bar, self._output):
            if each is not None:
                each.close()
        self._bar, self._output, self._done = None, None, 0

    def _go_on_from(self, earlier: "progress_bar") -> None:
        self._history = earlier._history

    def _record(self, step: int, metrics: dict[str, Any]) -> None:
        while self._history and self._history[-1]["step"] >= step:  # The run has begun again.
            self._history.pop()
        self._history.append(
            {name: to_number(each) for name, each in metrics.items() if is_number(each)} | {"step": step}
        )


class _LiveOutput:
    """One output of a cell, which is replaced in place. That needs no widgets."""

    def __init__(self, history: list[dict[str, float]], curves: Sequence[str] | None) -> None:
        self._history, self._curves = history, curves
        self._handle: Any = None
        self._next_draw = -inf

    def show(self, text: str, share: float | None) -> None:
        self._text, self._share = text, share
        if (began := time.perf_counter()) >= self._next_draw:
            self._draw()
            # A long run's curves take longer to draw, and must not slow its steps.
            self._next_draw = began + max(_REDRAW_S, 50 * (time.perf_counter() - began))

    def close(self) -> None:
        self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        html = progress_html(self._text, self._share, self._history, self._curves)
        if self._handle is None:
            self._handle = display({"text/plain": self._text, "text/html": html}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": self._text, "text/html": html}, raw=True)
