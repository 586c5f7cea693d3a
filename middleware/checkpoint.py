"""Middleware that saves the run, and resumes it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import Any

from ding_llm._core import signals
from ding_llm._core.current_run import current_run
from ding_llm._core.log import Reminder, logger
from ding_llm.config import Config
from ding_llm.errors import InputError, Terminated, first_line, positive
from ding_llm.framework import Middleware, Role, interrupts, task, undo
from ding_llm.storage.checkpoints import START, Checkpoint, Checkpoints, saving, set_aside
from ding_llm.storage.loop_format import Encoded, Unsavable
from ding_llm.storage.run_folder import LOCK, NO_CHECKPOINT, check_unused, claim, locked
from ding_llm.storage.state import OccupiedError

from .evaluator import ranking_score
from .run_settings import RunSettings
from .session import Session, has_written

_UNUSED = {LOCK, "checkpoints", START}
_OUTPUTS = ("checkpoints", "model")


class CkptSaver(Middleware):
    """Saves the run in `save_dir`: every `train_freq` iterations, `every_minutes`, before a stop, and at the end.

    `checkpoints/iteration_<n>` and `checkpoints/final` hold the policy's `state_dict()` and the task's.
    `checkpoints/eval`, the best so far, and `model` hold what `save_model` writes; for a policy without that method,
    the first holds its state and the second is left out.
    `train_freq`, `keep`, `every_minutes` and `resume` default to the config's: the policy's, or that of `ding_init`
    for this folder.
    """

    roles = (Role.LEARNER, Role.EVALUATOR)
    writes = ()
    _is_rebuilt = False

    def __init__(
        self,
        policy: Any,
        save_dir: str | os.PathLike[str],
        train_freq: int | None = None,
        save_finish: bool = True,
        *,
        keep: int | None = None,
        every_minutes: float | None = None,
        resume: bool | None = None,
    ) -> None:
        root = Path(save_dir).expanduser().absolute()
        self._root = root.parent if root.name == "checkpoints" else root
        self._cfg = _config_of(policy, self._root)
        defaults = self._cfg or Config()
        self._policy, self._save_finish = policy, save_finish
        self._train_freq = defaults.checkpoint.every if train_freq is None else train_freq
        self._keep = defaults.checkpoint.keep if keep is None else int(positive("keep", keep))
        minutes = defaults.checkpoint.every_minutes if every_minutes is None else every_minutes
        self._interval_s = inf if minutes is None else 60 * positive("every_minutes", minutes)
        self._resume = defaults.resume if resume is None else resume
        if self._resume and task.router.link:
            raise InputError("The peers of Parallel.runner cannot resume. Use distributed.collectors instead.")
        if task.router.is_active and not task.has_role(Role.LEARNER):  # The rest of the folder is the learner's.
            self._train_freq, self._interval_s, self._save_finish = None, inf, False
            check_unused(self._root, ["checkpoints/eval"])
        else:
            self._claim = claim(self._root)
            self._is_rebuilt = has_written(self._root, _OUTPUTS)
            check_unused(self._root, [] if self._resume or self._is_rebuilt else _OUTPUTS)
        self._checkpoints = Checkpoints(self._root / "checkpoints")
        self._last_saved: int | None = None
        self._temporary: list[str] = []
        """The checkpoints that were taken only by the clock or at an error."""
        self._saved_time: float | None = None
        self._has_unsaved_steps = False
        self._settings_before_step: dict[str, Any] | None = None
        self._best = -inf
        self._begun = self._called = False
        self._saves_in_place = train_freq is not None
        self._awaits_restore = self._resume and (self._root / "checkpoints").exists()
        self._settings = RunSettings(self._cfg)
        self._tasks = 0
        self._reminder = Reminder()

    def __call__(self, ctx: Any) -> None:
        if self._resume and not self._begun:
            raise InputError("To resume, CkptSaver must be in the chain of task.run. Add it with task.use.")
        untrained = self._train_freq and ctx.train_iter == 0 and self._last_saved is None
        if untrained or (self._is_due(ctx) and not task._looping):
            self._last_saved = ctx.train_iter
            self._save(f"iteration_{ctx.train_iter}", ctx, with_loop=False)
            if not task._looping:
                self._prune()
        elif self._is_due(ctx) and self._saves_in_place:  # For the middleware after it. The loop's state follows.
            self._save(f"iteration_{ctx.train_iter}", ctx, with_loop=False)
        self._called = True
        self.on_evaluation(ctx)
        task.ensure_finish(self, ctx)

    @contextmanager
    def around_run(self, ctx: Any) -> Iterator[None]:
        self._settings_before_step = None
        if self._saved_time is None:
            self._saved_time = task.rest_time
        if task.router.link:
            yield
            return
        made = [each for each in (self._root / "checkpoints", self._root, *self._root.parents) if not each.exists()]
        try:
            with locked(self._root):
                if not self._begun:
                    self._begin(ctx)
                    self._begun, self._awaits_restore = True, False
                with interrupts.deferred(), signals.saving_on_interrupt():
                    yield
        finally:
            self._clear_if_unused(made)

    @property
    def saves_on_stop(self) -> bool:  # type: ignore[override]
        return self._begun

    def at_rest(self, ctx: Any) -> None:
        called, self._called, self._has_unsaved_steps = self._called, False, True
        if self._saved_time is None:  # It is called by another middleware.
            self._saved_time = task.rest_time
        is_due = called and self._is_due(ctx)
        if is_due or _pending_stop() or task.rest_time - self._saved_time >= self._interval_s:
            self._finish_work(ctx)
            is_resumable = self._save_step(ctx, is_temporary=not (is_due or _pending_stop()))
            if stop := _pending_stop():
                self._report_stop(ctx, is_resumable)
                raise stop

    def on_stop(self, ctx: Any) -> None:
        if not (self._begun and self._has_unsaved_steps):
            return
        try:
            with suppress(Exception):  # What stopped the run may fail an evaluation that is under way too.
                self._finish_work(ctx)
            self._report_stop(ctx, self._save_step(ctx, is_temporary=not _pending_stop()))
        except Exception as error:  # The cause of the stop is the one to raise.
            logger.error("The last finished step could not be saved: %s", first_line(error))

    def on_evaluation(self, ctx: Any) -> None:
        if self._awaits_restore or task.status.is_skipping or ctx.eval_value is None:
            return
        if (score := ranking_score(ctx)) > self._best:
            with signals.unabortable():
                self._make_way_for_best(score)
                if hasattr(self._policy, "save_model"):
                    self._save_model(getattr(ctx, "eval_policy", self._policy), self._root / "checkpoints" / "eval")
                else:
                    self._save("eval", ctx, with_loop=False)
                self._best = score
            logger.info("Kept train iter %d in checkpoints/eval, as the best so far.", ctx.train_iter)

    def on_finish(self, ctx: Any) -> None:
        if not self._save_finish:
            return
        self._finish_work(ctx)
        self._saved_time, self._has_unsaved_steps = task.rest_time, False
        with signals.unabortable():
            self._save("final", ctx, with_loop=self._begun)  # First, as the model can be made from it.
            self._checkpoints.remove(START)
            if hasattr(self._policy, "save_model"):
                self._save_model(self._policy, self._root / "model")
                logger.info("Saved the model in %s.", self._root / "model")

    def close(self) -> None:
        self._tasks += 1

    def state_dict(self) -> dict[str, Any]:
        changed = self._settings.changed_in_run() if self._settings_before_step is None else self._settings_before_step
        optional = {"settings": changed, "temporary": list(self._temporary)}
        filled = {name: value for name, value in optional.items() if value}
        return {"last_saved": self._last_saved, "best": self._best} | filled

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_saved, self._best = state["last_saved"], state["best"]
        self._temporary = list(state.get("temporary", ()))
        self._settings.restore(state.get("settings", {}))

    def _undo_point(self) -> Callable[[], None]:
        """The policy's, which a middleware may change before any optimizer steps. The best score is never undone."""
        if not self._begun:
            return lambda: None
        policy, settings = undo.UndoPoint(self._learner), self._settings.changed_in_run()

        def go_back() -> None:
            policy.go_back()
            self._settings_before_step = settings

        return go_back

    def _join(self, session: Session, goes_on: bool) -> None:
        root = session.place(self._root, [] if self._resume else _OUTPUTS)
        if root != self._root:
            self._root, self._claim, self._checkpoints = root, claim(root), Checkpoints(root / "checkpoints")
            self._last_saved, self._best, self._temporary = None, -inf, []
        if goes_on and not self._begun:  # The policy in memory is ahead of any checkpoint.
            self._settings.begin()
            self._begun, self._awaits_restore = True, False

    def _legacy(self) -> Any:
        """Not the saver itself, which would keep its policy in memory."""
        return self._root, self._last_saved, self._best, self._temporary

    def _go_on_from(self, earlier: Any) -> None:
        if earlier[0] == self._root:
            _, self._last_saved, self._best, self._temporary = earlier

    @property
    def _learner(self) -> Any:
        return getattr(self._policy, "learn_mode", self._policy)

    def _is_due(self, ctx: Any) -> bool:
        return bool(self._train_freq and ctx.train_iter - (self._last_saved or 0) >= self._train_freq)

    def _begin(self, ctx: Any) -> None:
        self._settings.begin()
        if self._resume and (found := self._checkpoints.latest()):
            return self._continue_from(found)
        if self._resume:
            check_unused(self._root, ["metrics.jsonl", "model"], NO_CHECKPOINT)
            logger.info("%s holds no checkpoint yet, so the run begins.", self._root)
        task.notify("on_checkpoint", ctx)
        if loop := self._loop(ctx):
            self._checkpoints.save(START, None, loop)

    def _continue_from(self, found: Checkpoint) -> None:
        loop, progress = found.loop, found.loop["task"]["progress"]
        if loop["tasks"] != self._tasks:
            raise InputError(
                f"{found.folder} is of a later task.start than this one. "
                "Give each stage a CkptSaver and a folder of its own."
            )
        changes = self._settings.resume_from(loop["config"], loop["task"])
        if found.policy is not None:
            self._learner.load_state_dict(found.policy)
        task.load_state_dict(loop["task"])
        step = loop["task"]["context"]["total_step"] + bool(progress["steps"])
        source = "its start" if found.policy is None else found.folder
        logger.info("Resuming after step %d, from %s.", step, source)
        if changes:
            logger.info("That changes %s.", "; ".join(changes.values()))

    def _save_step(self, ctx: Any, is_temporary: bool) -> bool:
        """Save the last finished step. Returns whether the run can resume from there."""
        name = f"iteration_{ctx.train_iter}"
        # After steps without an update, the name may be that of a checkpoint that is to stay.
        is_temporary &= name in self._temporary or not self._checkpoints.holds(name)
        self._temporary = [other for other in self._temporary if other != name and self._checkpoints.holds(other)]
        if is_temporary:
            self._temporary.append(name)
        else:
            self._last_saved = ctx.train_iter
        self._saved_time, self._has_unsaved_steps = task.rest_time, False
        is_resumable = self._save(name, ctx, with_loop=self._begun)
        self._prune()
        return is_resumable

    def _report_stop(self, ctx: Any, is_resumable: bool) -> None:
        advice = " Go on with resume=true." if is_resumable else ""
        step = ctx.total_step + 1 if task.progress.steps else ctx.total_step
        logger.info("Saved step %d in %s.%s", step, self._root, advice)

    def _prune(self) -> None:
        self._checkpoints.remove(START)
        self._checkpoints.prune(self._keep, self._temporary)

    def _make_way_for_best(self, score: float) -> None:
        """The steps that a resumed run makes again may have left a better model than this."""
        folder, note = self._root / "checkpoints" / "eval", self._root / ".best_score"
        with suppress(FileNotFoundError, ValueError):
            if self._resume and folder.exists() and float(note.read_text()) > score:
                set_aside(folder, "abandoned")
        with saving(folder):
            self._root.mkdir(parents=True, exist_ok=True)
            note.write_text(repr(float(score)))

    def _save_model(self, policy: Any, folder: Path) -> None:
        with saving(folder):
            try:
                policy.save_model(folder)
            except OccupiedError:
                set_aside(folder, "earlier")
                policy.save_model(folder)

    def _save(self, name: str, ctx: Any, with_loop: bool) -> bool:
        loop = self._loop(ctx) if with_loop else None
        self._checkpoints.save(name, self._learner.state_dict(), loop)
        return loop is not None

    def _finish_work(self, ctx: Any) -> None:
        if not self._begun:  # Only the policy is saved.
            return
        try:
            with signals.abortable():
                task.notify("on_checkpoint", ctx)
        except KeyboardInterrupt:  # SIGTERM does not wait for an evaluation that is under way.
            if not isinstance(interrupts.pending(), Terminated):
                raise

    def _loop(self, ctx: Any) -> Encoded | None:
        head = {"train_iter": ctx.train_iter, "tasks": self._tasks, "config": self._settings.at_start}
        try:
            return Encoded(head | {"task": task.state_dict()})
        except Unsavable as error:
            self._reminder.warn(
                "This run cannot be resumed, as only its policy can be saved: %s holds %s. "
                "Keep state to plain containers, numbers, text, arrays and tensors.",
                ".".join(map(str, error.keys[1:8])),
                error,
            )
            return None

    def _clear_if_unused(self, made: list[Path]) -> None:
        """A run that has written nothing leaves nothing."""
        if (
            made
            and not task.progress.steps
            and {each.name for each in (*self._root.glob("*"), *self._root.glob("checkpoints/*"))} <= _UNUSED
        ):
            self._checkpoints.remove(START)
            (self._root / LOCK).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in filter(Path.exists, made):
                    folder.rmdir()


def _pending_stop() -> BaseException | None:
    return interrupts.pending() or signals.pending()


def _config_of(policy: Any, root: Path) -> Config | None:
    if isinstance(own := getattr(policy, "cfg", None), Config):
        return own
    cfg = current_run.config
    return cfg if cfg and Path(cfg.out).expanduser().absolute() == root else None
