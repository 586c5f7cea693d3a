"""Middleware that saves the run, and resumes it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import Any

from ding_llm import interrupts
from ding_llm.checkpoints import START, Checkpoint, Checkpoints, saving, set_aside
from ding_llm.config import Config
from ding_llm.errors import InputError, positive
from ding_llm.framework import Middleware, Role, task, undo
from ding_llm.log import Reminder, logger
from ding_llm.loop_format import Encoded, Unsavable
from ding_llm.run_folder import LOCK, NO_CHECKPOINT, check_unused, claim, locked
from ding_llm.storage import OccupiedError

from .evaluator import ranking_score
from .loggers import run_config
from .run_settings import RunSettings
from .session import Session, has_written

_UNUSED = {LOCK, "checkpoints", START}
_OUTPUTS = ("checkpoints", "model")


class CkptSaver(Middleware):
    """Saves the run in `save_dir`: every `train_freq` iterations, after SIGTERM or Ctrl-C, and at the end.

    `checkpoints/iteration_<n>` and `checkpoints/final` hold the policy's `state_dict()` and the task's.
    `checkpoints/eval`, the best so far, and `model` hold what `save_model` writes; for a policy without that method,
    the first holds its state and the second is left out.
    `train_freq`, `keep` and `resume` default to the config's: the policy's, or that of `ding_init` for this folder.
    """

    roles = (Role.LEARNER, Role.EVALUATOR)
    writes = ()
    _undoes = _is_rebuilt = False

    def __init__(
        self,
        policy: Any,
        save_dir: str | os.PathLike[str],
        train_freq: int | None = None,
        save_finish: bool = True,
        *,
        keep: int | None = None,
        resume: bool | None = None,
    ) -> None:
        root = Path(save_dir).expanduser().absolute()
        self._root = root.parent if root.name == "checkpoints" else root
        self._cfg = _config_of(policy, self._root)
        defaults = self._cfg or Config()
        self._policy, self._save_finish = policy, save_finish
        self._train_freq = defaults.checkpoint.every if train_freq is None else train_freq
        self._keep = defaults.checkpoint.keep if keep is None else int(positive("keep", keep))
        self._resume = defaults.resume if resume is None else resume
        if self._resume and task.router.link:
            raise InputError("The peers of Parallel.runner cannot resume. Use distributed.collectors instead.")
        if task.router.is_active and not task.has_role(Role.LEARNER):  # The rest of the folder is the learner's.
            self._train_freq, self._save_finish = None, False
            check_unused(self._root, ["checkpoints/eval"])
        else:
            self._claim = claim(self._root)
            self._is_rebuilt = has_written(self._root, _OUTPUTS)
            check_unused(self._root, [] if self._resume or self._is_rebuilt else _OUTPUTS)
        self._checkpoints = Checkpoints(self._root / "checkpoints")
        self._last_saved: int | None = None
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
        if task.router.link:
            yield
            return
        made = [each for each in (self._root / "checkpoints", self._root, *self._root.parents) if not each.exists()]
        try:
            with locked(self._root):
                if not self._begun:
                    self._begin(ctx)
                    self._begun, self._awaits_restore = True, False
                with interrupts.deferred(), undo.saving_on_interrupt():
                    yield
        finally:
            self._clear_if_unused(made)

    def at_rest(self, ctx: Any) -> None:
        called, self._called, stop = self._called, False, interrupts.pending() or undo.pending()
        if stop or (called and self._is_due(ctx)):
            self._last_saved = ctx.train_iter
            whole = self._save(f"iteration_{ctx.train_iter}", ctx, with_loop=self._begun)
            self._prune()
            if stop:
                advice = " Go on with resume=true." * whole
                logger.info("Saved step %d in %s.%s", ctx.total_step + 1, self._root, advice)
                raise stop

    def on_evaluation(self, ctx: Any) -> None:
        if self._awaits_restore or task.is_skipping or ctx.eval_value is None:
            return
        if (score := ranking_score(ctx)) > self._best:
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
        self._save("final", ctx, with_loop=self._begun)  # First, as the model can be made from it.
        self._checkpoints.remove(START)
        if hasattr(self._policy, "save_model"):
            self._save_model(self._policy, self._root / "model")
            logger.info("Saved the model in %s.", self._root / "model")

    def close(self) -> None:
        self._tasks += 1

    def state_dict(self) -> dict[str, Any]:
        changed = self._settings.changed_in_run()
        return {"last_saved": self._last_saved, "best": self._best} | ({"settings": changed} if changed else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_saved, self._best = state["last_saved"], state["best"]
        self._settings.restore(state.get("settings", {}))

    def _join(self, session: Session, goes_on: bool) -> None:
        root = session.place(self._root, [] if self._resume else _OUTPUTS)
        if root != self._root:
            self._root, self._claim, self._checkpoints = root, claim(root), Checkpoints(root / "checkpoints")
            self._last_saved, self._best = None, -inf
        if goes_on and not self._begun:  # The policy in memory is ahead of any checkpoint.
            self._settings.begin()
            self._begun, self._awaits_restore = True, False

    def _legacy(self) -> Any:
        """Not the saver itself, which would keep its policy in memory."""
        return self._root, self._last_saved, self._best

    def _go_on_from(self, earlier: Any) -> None:
        if earlier[0] == self._root:
            _, self._last_saved, self._best = earlier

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

    def _prune(self) -> None:
        self._checkpoints.remove(START)
        if self._keep:
            self._checkpoints.prune(self._keep)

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

    def _loop(self, ctx: Any) -> Encoded | None:
        task.notify("on_checkpoint", ctx)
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


def _config_of(policy: Any, root: Path) -> Config | None:
    if isinstance(own := getattr(policy, "cfg", None), Config):
        return own
    cfg = run_config()
    return cfg if cfg and Path(cfg.out).expanduser().absolute() == root else None
