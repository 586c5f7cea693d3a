"""One call of `task.run`: step after step, with the hooks between them and the saves at an error."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from ding_llm._core import signals
from ding_llm._core.log import logger

from . import undo
from .registry import Registry

if TYPE_CHECKING:
    from .runner import Task


class Loop:
    """`run_step(is_last)` runs the chain once, and returns whether a middleware has ended the run.

    `abandon` ends a failed step's work on other threads.
    """

    def __init__(
        self, task: "Task", registry: Registry, run_step: Callable[[bool], bool], abandon: Callable[[], None]
    ) -> None:
        self._task = task
        self._registry = registry
        self._run_step = run_step
        self._abandon = abandon
        self._kept_at_rest: dict[str, Any] = {}

    def run(self, steps: int) -> None:
        task = self._task
        if task.progress.ended or task.progress.steps >= steps:
            task.finish = True
            logger.info("The run has no steps left. To go on, raise train.steps or data.epochs.")
        else:
            self._run_steps(steps)
        # A last evaluation may hang, so SIGTERM does not wait for it.
        with self._saving_on_error(), signals.abortable(rescue=partial(task.notify, "on_stop", task.ctx)):
            task.notify("on_finish", task.ctx)

    def _run_steps(self, steps: int) -> None:
        task = self._task
        self._note_kept_fields()
        if task.progress.steps:  # A checkpoint has the context of its last step.
            task.renew()
        task.last_step = task.ctx.total_step + steps - task.progress.steps - 1
        for step in range(task.progress.steps + 1, steps + 1):
            with self._undoable():
                ended = self._run_step(step == steps)
            task.progress.steps = step
            task.progress.ended = ended
            task.notify("on_step_end", task.ctx)
            task.rest_time = time.monotonic()
            with self._saving_on_error():
                task.notify("at_rest", task.ctx)
            if task.finish or not task.running:
                return
            signals.stop_if_interrupted()
            self._note_kept_fields()
            task.renew()

    def _undoable(self) -> AbstractContextManager[None]:
        """Guard a step, if a saver or the host has a use for undoing it."""
        save = self._save_last_step if self._saves_on_stop() else None
        host = self._task.host
        if not (save or host.is_interactive):
            return nullcontext()
        return undo.whole_step(self._task.ctx, self._registry.undo_parts(), self._abandon, save, host)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Guard work between two steps, when the state can be saved as it is."""
        try:
            yield
        except BaseException:
            self._task.notify("on_stop", self._task.ctx)
            raise

    def _saves_on_stop(self) -> bool:
        return any(middleware.saves_on_stop for middleware in self._registry.hooked.values())

    def _note_kept_fields(self) -> None:
        self._kept_at_rest = undo.kept_fields(self._task.ctx) if self._saves_on_stop() else {}

    def _save_last_step(self) -> None:
        """Show the savers the context as the last step left it, as a resumed run renews it first."""
        task = self._task
        undone = task.ctx
        task.ctx = undo.with_fields(undone, self._kept_at_rest)
        try:
            task.notify("on_stop", task.ctx)
        finally:
            task.ctx = undone
