"""Times whole iterations, or each middleware."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.framework import Context, Middleware, task
from ding_llm.framework.halves import Step, around


class epoch_timer(Middleware):
    """Logs the time from its forward half to its backward half, so use it first."""

    writes = ()

    def __init__(self, print_per: int = 1, smooth_window: int = 10) -> None:
        self._print_per = print_per
        self._records: deque[float] = deque(maxlen=print_per * smooth_window)

    def __call__(self, ctx: Context) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._records.append(time.perf_counter() - began)
        if ctx.total_step % self._print_per == 0:
            _log("Epoch Timer", "", self._records)


class StepTimer:
    """For `task.use_wrapper`: logs the time of each middleware's own two halves. `records` holds recent seconds."""

    def __init__(self, print_per_step: int = 1, smooth_window: int = 10) -> None:
        self._print_per = print_per_step
        self.records: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=print_per_step * smooth_window))

    def __call__(self, fn: Step) -> Step:
        name = name_of(fn)

        def timed(ctx: Context) -> Iterator[None]:
            halves = []

            @contextmanager
            def stopwatch() -> Iterator[None]:
                began = time.perf_counter()
                yield
                halves.append(time.perf_counter() - began)

            yield from around(fn, stopwatch)(ctx)
            self.records[name].append(sum(halves))
            if ctx.total_step % self._print_per == 0:
                _log("Step Timer", f" {name}", self.records[name])

        timed.__name__ = name
        return timed


def _log(timer: str, subject: str, seconds: deque[float]) -> None:
    node = task.router.node_id or 0
    logger.info(
        "[%s][Node:%2d]%s: Cost: %.2fms, Mean: %.2fms", timer, node, subject, seconds[-1] * 1e3, fmean(seconds) * 1e3
    )
