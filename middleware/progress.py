"""Shows how a run is going."""

import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from ding_llm.framework import Middleware, Role, task
from ding_llm.log import logger

from .metrics import step_metrics

_SHOWN = {"reward": ".3f", "loss": ".3f", "kl": ".2g", "logprob_gap": ".1e", "truncated": ".0f"}
_FORMAT = "{bar:12} {n}/{total}, {remaining} left{postfix}"


class progress_bar(Middleware):
    """A bar with the reward and the time left. Where the output is a file, it logs one line per step instead.

    `total` is the number of steps; by default, `max_step` of `task.run`.
    """

    roles = (Role.LEARNER,)
    writes = ()

    def __init__(self, total: int | None = None) -> None:
        self._total = total
        self._bar: Any = None
        self._done, self._began = 0, 0.0

    def __call__(self, ctx: Any) -> Iterator[None]:
        total = self._total or task.max_step
        if not self._done:
            self._began = time.perf_counter() - task.iteration_seconds
            if sys.stderr.isatty() or "ipykernel" in sys.modules:
                self._bar = tqdm(total=total, unit="step", dynamic_ncols=True, bar_format=_FORMAT if total else None)
        yield
        self._done += 1
        metrics = step_metrics(ctx)
        text = ", ".join(
            f"{name} {metrics[name]:{form}}" for name, form in _SHOWN.items() if metrics.get(name) is not None
        )
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
        elif total:
            left = (time.perf_counter() - self._began) / self._done * max(total - self._done, 0)
            logger.info("Step %d/%d: %s; %s left", self._done, total, text, tqdm.format_interval(left))
        else:
            logger.info("Step %d: %s", self._done, text)

    def on_finish(self, ctx: Any) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._done = None, 0
