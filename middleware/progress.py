"""Shows how a run is going."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any, Self

from tqdm import tqdm

from ding_llm._core.log import logger
from ding_llm.framework import Context, Middleware, RLContext, Role, task
from ding_llm.notebook.curves import LiveCurves

from .metrics import is_number, step_metrics, to_number

_SHOWN = {"reward": ".3f", "loss": ".3f", "kl": ".2g", "logprob_gap": ".1e", "truncated": ".0f"}


class progress_bar(Middleware):
    """A bar with the reward and the time left. Where the output is a file, it logs one line per step instead.

    `total` is the number of steps; by default, `max_step` of `task.run`.
    In a notebook it also plots the whole run so far: the metrics named in `curves`, by default the usual ones.
    """

    roles = (Role.LEARNER,)
    writes = ()

    def __init__(self, total: int | None = None, curves: Sequence[str] | None = None) -> None:
        self._total = total
        self._curve_names = [curves] if isinstance(curves, str) else curves
        self.history: list[dict[str, float]] = []
        """In a notebook, the numbers of each step so far."""
        self._done = 0
        self._seconds: deque[float] = deque(maxlen=9)
        self._bar: Any = None
        self._curves: LiveCurves | None = None

    def __call__(self, ctx: RLContext) -> Iterator[None]:
        total = self._total or task.max_step
        yield
        self._done = max(self._done, task.progress.steps) + 1
        self._seconds.append(task.iteration_seconds)
        metrics = step_metrics(ctx)
        parts = [f"{name} {metrics[name]:{form}}" for name, form in _SHOWN.items() if metrics.get(name) is not None]
        if total:
            total = max(total, self._done)
            # The median, so that a step which loaded, evaluated or saved does not skew it.
            parts.insert(0, f"{tqdm.format_interval(median(self._seconds) * (total - self._done))} left")
        if task.host.is_interactive:
            self._record(ctx.total_step + 1, metrics | {"train_iter": ctx.train_iter, "step_time": self._seconds[-1]})
            self._show_curves(ctx.total_step + 1, total, parts)
        elif sys.stderr.isatty():
            self._show_bar(total, parts)
        else:
            logger.info("%s", _line(self._done, total, parts))

    @contextmanager
    def around_run(self, ctx: Context) -> Iterator[None]:
        try:
            yield
        finally:
            if task.host.is_interactive:  # The next run is in another cell, also after an interrupt.
                self.close()

    def on_finish(self, ctx: Context) -> None:
        self.close()

    def close(self) -> None:
        for output in (self._bar, self._curves):
            if output is not None:
                output.close()
        self._bar = None
        self._curves = None
        self._done = 0

    def go_on_from(self, earlier: Self) -> None:
        self.history = earlier.history

    def _show_bar(self, total: int | None, parts: list[str]) -> None:
        if self._bar is None:
            self._bar = tqdm(total=total, dynamic_ncols=True, bar_format="{bar:12} {desc}")
        self._bar.set_description_str(_line(self._done, total, parts), refresh=False)
        self._bar.update()

    def _show_curves(self, step: int, total: int | None, parts: list[str]) -> None:
        """The steps are numbered through all of the notebook's calls of `task.run`."""
        if self._curves is None:
            self._curves = LiveCurves(self.history, self._curve_names)
        if total:
            self._curves.show(_line(step, step + total - self._done, parts), self._done / total)
        else:
            self._curves.show(_line(step, None, parts), None)

    def _record(self, step: int, metrics: dict[str, Any]) -> None:
        while self.history and self.history[-1]["step"] >= step:  # The run has begun again.
            self.history.pop()
        numbers = {name: to_number(value) for name, value in metrics.items() if is_number(value)}
        self.history.append(numbers | {"step": step})


def _line(step: int, last_step: int | None, parts: list[str]) -> str:
    place = f"{step}/{last_step}" if last_step else step
    return f"Step {place}: {', '.join(parts)}"
