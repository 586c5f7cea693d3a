"""Middleware that saves the run, and resumes it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any

from ding_llm._core import signals
from ding_llm._core.current_run import current_run
from ding_llm._core.log import Reminder, logger
from ding_llm.config import Config
from ding_llm.errors import InputError, Terminated, first_line, positive
from ding_llm.framework import Context, RLContext, Role, task
from ding_llm.notebook import RunWriter, Session, kernel_host
from ding_llm.policies import LLMPolicy
from ding_llm.policies.upgrade import keep_former_values
from ding_llm.storage.checkpoints import START, Checkpoint, Checkpoints, saving, set_aside
from ding_llm.storage.codec import Unsavable, gathered
from ding_llm.storage.loop_format import Encoded
from ding_llm.storage.publish import OccupiedError, publishing
from ding_llm.storage.run_folder import LOCK, NO_CHECKPOINT, check_unused, claim, locked
from ding_llm.storage.run_settings import RunSettings

from .evaluator import ranking_score

_UNUSED = {LOCK, "checkpoints", START}
_OUTPUTS = ("checkpoints", "model")


@dataclass
class _Records:
    """What a saver knows of its earlier saves."""

    last_saved: int | None = None
    """The `train_iter` of the last checkpoint that is to stay."""
    best: float = -inf
    temporary: list[str] = field(default_factory=list)
    """The checkpoints that were taken only by the clock or at an error."""


class CkptSaver(RunWriter):
    """Saves the run in `save_dir`: every `train_freq` iterations, `every_minutes`, before a stop, and at the end.

    `checkpoints/iteration_<n>` and `checkpoints/final` hold the policy's `state_dict()` and the task's.
    `checkpoints/eval`, the best so far, and `model` hold what `save_model` writes; for a policy without that method,
    the first holds its state and the second is left out.
    `train_freq`, `keep`, `every_minutes` and `resume` default to the config's: the policy's, or that of `ding_init`
    for this folder.
    """

    roles = (Role.LEARNER, Role.EVALUATOR)
    writes = ()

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
        self.policy = policy
        self._save_finish = save_finish
        self._train_freq = defaults.checkpoint.every if train_freq is None else train_freq
        self._keep = defaults.checkpoint.keep if keep is None else int(positive("keep", keep))
        minutes = defaults.checkpoint.every_minutes if every_minutes is None else every_minutes
        self._interval_s = inf if minutes is None else 60 * positive("every_minutes", minutes)
        self.resumes = defaults.resume if resume is None else resume
        if self.resumes and task.router.link:
            raise InputError("The peers of Parallel.runner cannot resume. Use distributed.collectors instead.")
        if task.router.is_active and not task.has_role(Role.LEARNER):  # The rest of the folder is the learner's.
            self._train_freq = None
            self._interval_s = inf
            self._save_finish = False
            check_unused(self._root, ["checkpoints/eval"])
        else:
            self._claim = claim(self._root)
            self.is_rebuilt = kernel_host.has_written(self._root, _OUTPUTS)
            check_unused(self._root, [] if self.resumes or self.is_rebuilt else _OUTPUTS)
        self._checkpoints = Checkpoints(self._root / "checkpoints")
        self._records = _Records()
        self._saved_time: float | None = None
        self._has_unsaved_steps = False
        self._begun = False
        """Whether a `task.run` has entered it, so that it saves the loop's state with the policy's."""
        self._called_in_step = False
        self._saves_in_place = train_freq is not None
        self._awaits_restore = self.resumes and (self._root / "checkpoints").exists()
        self._settings = RunSettings(self._cfg)
        self._tasks_ended = 0
        self._reminder = Reminder()

    def __call__(self, ctx: RLContext) -> None:
        if self.resumes and not self._begun:
            raise InputError("To resume, CkptSaver must be in the chain of task.run. Add it with task.use.")
        untrained = self._train_freq and ctx.train_iter == 0 and self._records.last_saved is None
        if untrained or (self._is_due(ctx) and not task.is_looping):
            self._records.last_saved = ctx.train_iter
            self._save(f"iteration_{ctx.train_iter}", ctx, with_loop=False)
            if not task.is_looping:
                self._prune()
        elif self._is_due(ctx) and self._saves_in_place:  # For the middleware after it. The loop's state follows.
            self._save(f"iteration_{ctx.train_iter}", ctx, with_loop=False)
        self._called_in_step = True
        self.on_evaluation(ctx)
        task.ensure_finish(self, ctx)

    @contextmanager
    def around_run(self, ctx: Context) -> Iterator[None]:
        self._settings.follow_config()
        if self._saved_time is None:
            self._saved_time = task.rest_time
        if task.router.link:
            yield
            return
        made = [path for path in (self._root / "checkpoints", self._root, *self._root.parents) if not path.exists()]
        try:
            with locked(self._root):
                if not self._begun:
                    self._begin(ctx)
                    self._begun = True
                    self._awaits_restore = False
                with signals.deferred(saves=True):
                    yield
        finally:
            self._clear_if_unused(made)

    @property
    def saves_on_stop(self) -> bool:  # type: ignore[override]
        return self._begun

    def at_rest(self, ctx: Context) -> None:
        is_due = self._called_in_step and self._is_due(ctx)
        self._called_in_step = False
        self._has_unsaved_steps = True
        self._save_given_tokenizer()
        if self._saved_time is None:  # It is called by another middleware.
            self._saved_time = task.rest_time
        if is_due or signals.pending() or task.rest_time - self._saved_time >= self._interval_s:
            self._finish_work(ctx)
            is_resumable = self._save_step(ctx, is_temporary=not (is_due or signals.pending()))
            if stop := signals.pending():
                self._report_stop(ctx, is_resumable)
                raise stop

    def on_stop(self, ctx: Context) -> None:
        if not (self._begun and self._has_unsaved_steps):
            return
        try:
            with suppress(Exception):  # What stopped the run may fail an evaluation that is under way too.
                self._finish_work(ctx)
            self._report_stop(ctx, self._save_step(ctx, is_temporary=not signals.pending()))
        except Exception as error:  # The cause of the stop is the one to raise.
            logger.error("The last finished step could not be saved: %s", first_line(error))

    def on_evaluation(self, ctx: Context) -> None:
        if self._awaits_restore or task.status.is_skipping or ctx.eval_value is None:
            return
        if (score := ranking_score(ctx)) > self._records.best:
            with signals.unabortable():
                self._make_way_for_best(score)
                if hasattr(self.policy, "save_model"):
                    self._save_model(getattr(ctx, "eval_policy", self.policy), self._root / "checkpoints" / "eval")
                else:
                    self._save("eval", ctx, with_loop=False)
                self._records.best = score
            logger.info("Kept train iter %d in checkpoints/eval, as the best so far.", ctx.train_iter)

    def on_finish(self, ctx: Context) -> None:
        if not self._save_finish:
            return
        self._finish_work(ctx)
        self._note_saved()
        with signals.unabortable():
            self._save("final", ctx, with_loop=self._begun)  # First, as the model can be made from it.
            self._checkpoints.remove(START)
            if hasattr(self.policy, "save_model"):
                self._save_model(self.policy, self._root / "model")
                logger.info("Saved the model in %s.", self._root / "model")

    def close(self) -> None:
        self._tasks_ended += 1

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"last_saved": self._records.last_saved, "best": self._records.best}
        if settings := self._settings.state_dict():
            state["settings"] = settings
        if self._records.temporary:
            state["temporary"] = list(self._records.temporary)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._records.last_saved = state["last_saved"]
        self._records.best = state["best"]
        self._records.temporary = list(state.get("temporary", ()))
        self._settings.restore(state.get("settings", {}))

    def undo_parts(self) -> Sequence[Any]:
        """The policy, which a middleware may change before any optimizer steps. The best score is never undone."""
        if not self._begun:
            return []
        return [self.policy.counters if isinstance(self.policy, LLMPolicy) else self._learner, self._settings]

    def join(self, session: Session, goes_on: bool) -> None:
        root = session.place(self._root, [] if self.resumes else _OUTPUTS)
        if root != self._root:
            self._root = root
            self._claim = claim(root)
            self._checkpoints = Checkpoints(root / "checkpoints")
            self._records = _Records()
        self._records = session.shared((CkptSaver, root), self._records)
        if goes_on and not self._begun:  # The policy in memory is ahead of any checkpoint.
            self._settings.begin()
            self._begun = True
            self._awaits_restore = False

    @property
    def _learner(self) -> Any:
        return getattr(self.policy, "learn_mode", self.policy)

    def _is_due(self, ctx: Context) -> bool:
        return bool(self._train_freq and ctx.train_iter - (self._records.last_saved or 0) >= self._train_freq)

    def _begin(self, ctx: Context) -> None:
        if self.resumes and (found := self._checkpoints.latest(lazy=_has_ranks(self._learner))):
            return self._continue_from(found)
        self._settings.begin()
        if self.resumes:
            check_unused(self._root, ["metrics.jsonl", "model"], NO_CHECKPOINT)
            logger.info("%s holds no checkpoint yet, so the run begins.", self._root)
        task.notify("on_checkpoint", ctx)
        if loop := self._loop_state(ctx):
            self._checkpoints.save(START, None, loop)

    def _continue_from(self, found: Checkpoint) -> None:
        loop = found.loop
        if loop["tasks"] != self._tasks_ended:
            raise InputError(
                f"{found.folder} is of a later task.start than this one. "
                "Give each stage a CkptSaver and a folder of its own."
            )
        stored = loop["config"]
        if self._cfg and stored:
            has_evaluated = loop["task"]["context"].get("last_eval_value", -inf) > -inf
            stored = keep_former_values(self._cfg, stored, self._cfg.evaluates or has_evaluated)
        self._settings.begin()
        changes = self._settings.resume_from(stored, loop["task"])
        if found.policy is not None:
            state = _with_own_entries_read(found.policy) if _has_ranks(self._learner) else found.policy
            self._learner.load_state_dict(state)
        task.load_state_dict(loop["task"])
        step = loop["task"]["context"]["total_step"]
        if loop["task"]["progress"]["steps"]:
            step += 1
        source = "its start" if found.policy is None else found.folder
        logger.info("Resuming after step %d, from %s.", step, source)
        if changes:
            logger.info("That changes %s.", "; ".join(changes.values()))

    def _save_given_tokenizer(self) -> None:
        """Readers of a run that is under way would otherwise show its tokens by the tokenizer of `model.path`."""
        folder = self._root / "tokenizer"
        if isinstance(self.policy, LLMPolicy) and self.policy.models.tokenizer_id and not folder.exists():
            with saving(folder), publishing(folder) as unfinished:
                self.policy.tokenizer.save_pretrained(unfinished)

    def _save_step(self, ctx: Context, is_temporary: bool) -> bool:
        """Save the last finished step. Returns whether the run can resume from there."""
        name = f"iteration_{ctx.train_iter}"
        # After steps without an update, the name may be that of a checkpoint that is to stay.
        is_temporary &= name in self._records.temporary or not self._checkpoints.holds(name)
        others = [other for other in self._records.temporary if other != name]
        self._records.temporary = list(filter(self._checkpoints.holds, others))
        if is_temporary:
            self._records.temporary.append(name)
        else:
            self._records.last_saved = ctx.train_iter
        self._note_saved()
        is_resumable = self._save(name, ctx, with_loop=self._begun)
        self._prune()
        return is_resumable

    def _note_saved(self) -> None:
        self._saved_time = task.rest_time
        self._has_unsaved_steps = False

    def _report_stop(self, ctx: Context, is_resumable: bool) -> None:
        advice = " Go on with resume=true." if is_resumable else ""
        step = ctx.total_step + 1 if task.progress.steps else ctx.total_step
        logger.info("Saved step %d in %s.%s", step, self._root, advice)

    def _prune(self) -> None:
        self._checkpoints.remove(START)
        self._checkpoints.prune(self._keep, self._records.temporary)

    def _make_way_for_best(self, score: float) -> None:
        """Set the best model aside if it beats this one, as one from steps that a resumed run makes again may."""
        folder = self._root / "checkpoints" / "eval"
        note = self._root / ".best_score"
        with suppress(FileNotFoundError, ValueError):
            if self.resumes and folder.exists() and float(note.read_text()) > score:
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

    def _save(self, name: str, ctx: Context, with_loop: bool) -> bool:
        loop = self._loop_state(ctx) if with_loop else None
        self._checkpoints.save(name, self._learner.state_dict(), loop)
        return loop is not None

    def _finish_work(self, ctx: Context) -> None:
        if not self._begun:  # Only the policy is saved.
            return
        try:
            with signals.abortable():
                task.notify("on_checkpoint", ctx)
        except KeyboardInterrupt:  # SIGTERM does not wait for an evaluation that is under way.
            if not isinstance(signals.pending(), Terminated):
                raise

    def _loop_state(self, ctx: Context) -> Encoded | None:
        head = {"train_iter": ctx.train_iter, "tasks": self._tasks_ended, "config": self._settings.at_start}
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
        """Remove the folders that were `made` for a run which has written nothing."""
        if not made or task.progress.steps:
            return
        names = {path.name for path in (*self._root.glob("*"), *self._root.glob("checkpoints/*"))}
        if names <= _UNUSED:
            self._checkpoints.remove(START)
            (self._root / LOCK).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in filter(Path.exists, made):
                    folder.rmdir()


def _has_ranks(policy: Any) -> bool:
    return isinstance(policy, LLMPolicy) and policy.cfg.distributed.learners > 1


def _with_own_entries_read(state: Mapping[str, Any]) -> dict[str, Any]:
    """The ranks read their own rows of the weights and moments. What a subclass has added comes as whole tensors."""
    sharded = ("model", "optimizer", "critic")
    return {name: entry if name in sharded else gathered(entry) for name, entry in state.items()}


def _config_of(policy: Any, root: Path) -> Config | None:
    if isinstance(own := getattr(policy, "cfg", None), Config):
        return own
    cfg = current_run.config
    return cfg if cfg and Path(cfg.out).expanduser().absolute() == root else None
