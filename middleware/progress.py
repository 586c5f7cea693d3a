"""Shows how a run is going."""

import sys
from collections import deque
from collections.abc import Iterator
from statistics import median
from typing import Any

from tqdm.auto import tqdm

from ding_llm.framework import Middleware, Role, task
from ding_llm.log import logger

from .metrics import step_metrics

_SHOWN = {"reward": ".3f", "loss": ".3f", "kl": ".2g", "logprob_gap": ".1e", "truncated": ".0f"}


class progress_bar(Middleware):
    """A bar with the reward and the time left. Where the output is a file, it logs one line per step instead.

    `total` is the number of steps; by default, `max_step` of `task.run`.
    """

    roles = (Role.LEARNER,)
    writes = ()

    def __init__(self, total: int | None = None) -> None:
        self._total = total
        self._bar: Any = None
        self._done = 0
        self._seconds: deque[float] = deque(maxlen=9)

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
        text = f"Step {self._done}{f'/{total}' if total else ''}: {', '.join(parts)}"
        if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
            logger.info("%s", text)
            return
        if self._bar is None:
            self._bar = tqdm(total=total, dynamic_ncols=True, bar_format="{bar:12} {desc}")
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    def on_finish(self, ctx: Any) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._done = None, 0
