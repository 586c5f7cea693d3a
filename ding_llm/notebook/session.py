"""The run that a kernel has under way. It lasts as long as its policy, whatever cells are run again."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, Role, task
from ding_llm.framework.chain import walk
from ding_llm.framework.halves import Step
from ding_llm.framework.registry import kind_of
from ding_llm.framework.undo import renewed
from ding_llm.policies import LLMPolicy
from ding_llm.storage.run_folder import RunFolder, check_unused

from .cells import Cell, running_cell
from .settings import POLICY_KEYS, changes, merge

_T = TypeVar("_T")


class RunWriter(Middleware):
    """A middleware that writes to the run's folder, and so has to learn which run a notebook's chain belongs to."""

    is_rebuilt = False
    """Its files were there when it was made, from an earlier chain of this kernel."""
    resumes = False

    def join(self, session: "Session", goes_on: bool) -> None:
        """Called before each `task.run` in a notebook. `goes_on` is False if the chain begins a run."""


class Session:
    """It holds no policy, so that a notebook can free one."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self._configs = [cfg]
        self._requested_out = _absolute(cfg.out)
        self._has_out = "out" in cfg.model_fields_set
        self._aliases = {self._requested_out}
        """All paths by which a cell may mean this run's folder."""
        self._init_cell = running_cell()
        self._needs_new_folder = False
        """The folder is an earlier run's. It is changed only once something would write there."""
        self._forget_run()
        self.folder = RunFolder(cfg) if cfg.resume else self._free_folder()

    def _forget_run(self) -> None:
        self._policies: list[Callable[[], Any]] = []
        self._earlier_steps: list[Middleware] = []
        self._shared: dict[Any, Any] = {}
        self._chain_cell: Cell | None = None
        self._initial_fields: dict[str, Any] = {}
        self._ctx: Context | None = None
        self._runs = 0
        self._other_folders: set[Path] = set()
        self._warnings: set[str] = set()

    def adopt(self, cfg: Config) -> bool:
        """Take on the changes of `cfg` if it is this run's, from a cell that was run again. Returns whether it is."""
        if not self._is_this_run(cfg):
            return False
        if cfg is not self.cfg:
            self._init_cell = running_cell()
        changed = changes(self.cfg, cfg)
        if fixed := [key for key in changed if key.startswith(POLICY_KEYS)]:
            logger.warning("A change of %s begins a new run. Make the policy and the chain again.", ", ".join(fixed))
            return False
        cfg.out = self.cfg.out
        if cfg is not self.cfg:
            merge(self.cfg, cfg)
            self._configs.append(cfg)
        if changed:
            logger.info(
                "Changed %s. Build the chain again, as some middleware read it only once.", "; ".join(changed.values())
            )
        return True

    def _is_this_run(self, cfg: Config) -> bool:
        cell = running_cell()
        if "out" in cfg.model_fields_set:  # A sweep in one cell has a run for each of its configs.
            return _absolute(cfg.out) in self._aliases and (cfg is self.cfg or cell != self._init_cell)
        return cfg is self.cfg or (not self._has_out and cell is not None and cell.repeats(self._init_cell))

    # For the middleware that write

    def owns(self, folder: Path) -> bool:
        """Whether what lies there may be of this kernel's making."""
        if folder in self._other_folders:
            return True
        has_begun = self.folder.is_written or self._ctx is not None or self._needs_new_folder
        return folder in self._aliases and (has_begun or folder != self.folder.location)

    def place(self, folder: Path, names: Iterable[str]) -> Path:
        """Where a middleware that was given `folder` may write `names`."""
        if folder in self._aliases:
            if self._needs_new_folder:
                self.folder.move_to(self._free_folder())
                self._needs_new_folder = False
            return _absolute(self.cfg.out)
        if folder not in self._other_folders:
            check_unused(folder, names)
            self._other_folders.add(folder)
        return folder

    def shared(self, key: Any, value: _T) -> _T:
        """The value that this run first had under `key`. A middleware with a policy keeps its records this way."""
        first: _T = self._shared.setdefault(key, value)
        return first

    def _free_folder(self) -> RunFolder:
        """The requested folder, or else the first of `<out>-2`, `<out>-3` and so on that holds no run."""
        requested = self._requested_out
        numbered = (requested.with_name(f"{requested.name}-{number}") for number in itertools.count(2))
        for path in itertools.chain([requested], numbered):
            check_unused(path, ())  # A place that cannot be written is still an error.
            try:
                folder = RunFolder(self.cfg, path)
            except InputError:
                continue
            break
        if path != _absolute(self.cfg.out):
            shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
            logger.warning("%s has another run, so this one goes to %s, which cfg.out now names.", self.cfg.out, shown)
            for cfg in self._configs:
                cfg.out = shown
        self._aliases.add(path)
        return folder

    # Around each task.run

    def before_run(self, chain: Sequence[Step]) -> bool:
        """Let the chain go on where the last one stopped, if it has its policy. False if it has no part in the run."""
        steps = _middleware_of(chain)
        writers = [step for step in steps if isinstance(step, RunWriter)]
        trained = [step.policy for step in steps if step.updates_policy]
        if not trained and not writers:
            return False
        policies = trained or _used_policies(steps)
        if self._ctx is not None and not self._goes_on(writers, policies):
            self._forget_run()
            self._needs_new_folder = not any(writer.resumes for writer in writers)
        for writer in writers:
            writer.join(self, goes_on=self._ctx is not None)
        if policies:
            self._warn_of_stale_policy(policies)
            self._policies = list(map(_weak_reference, policies))
        task.progress.runs = max(task.progress.runs, self._runs)
        if not task.has_run:
            self._carry_context()
        self._carry_steps(steps)
        self._chain_cell = task.origin
        return True

    def after_run(self, chain: Sequence[Step]) -> None:
        self._runs = task.progress.runs
        steps = [step for step in _middleware_of(chain) if _takes_over_state(step)]
        kinds = set(map(kind_of, steps))
        # Those of other kinds stay: a chain that only evaluates must not cost the place in the data.
        self._earlier_steps = steps + [step for step in self._earlier_steps if kind_of(step) not in kinds]
        if task.has_run:
            self._ctx = task.ctx

    def _goes_on(self, writers: list[RunWriter], policies: list[Any]) -> bool:
        """Whether the chain continues the run. If not, it is another run or a next stage, and starts at step 1."""
        if not self.folder.is_intact and not self._needs_new_folder:
            return False
        is_known = any(known() is policy for known in self._policies for policy in policies)
        if policies and self._policies and not is_known:
            if task.has_run and task.ctx.total_step:
                raise InputError("This chain has a new policy in the middle of a run. Build it again from task.start.")
            return False
        if task.has_run or (task.origin and task.origin.repeats(self._chain_cell)):
            return True
        return not self._needs_new_folder and any(writer.is_rebuilt for writer in writers)

    def _carry_context(self) -> None:
        """Give the new context the last one's kept fields. One whose initial value the user has edited is left."""
        before = self._initial_fields
        initial = {name: value for name, value in vars(task.ctx).items() if isinstance(value, int | float | str)}
        self._initial_fields = initial
        if self._ctx is None:
            return
        last = renewed(self._ctx)
        declared = {field.name for field in fields(task.ctx)}
        for name in last.kept_keys | {"total_step"}:
            is_edited = name in initial and name in before and initial[name] != before[name]
            if last.has_attr(name) and (name in declared or not task.ctx.has_attr(name)) and not is_edited:
                setattr(task.ctx, name, getattr(last, name))
        task.ctx.keep(*last.kept_keys)

    def _carry_steps(self, steps: list[Middleware]) -> None:
        """Pair each new middleware with the first of its kind that has left the chain."""
        left = [step for step in self._earlier_steps if id(step) not in map(id, steps)]
        new = [step for step in steps if id(step) not in map(id, self._earlier_steps)]
        for step in new:
            kinds = list(map(kind_of, left))
            if kind_of(step) in kinds:
                step.go_on_from(left.pop(kinds.index(kind_of(step))))

    def _warn_of_stale_policy(self, policies: list[Any]) -> None:
        """A cell that was run again may have left the chain with a policy that the user no longer sees."""
        if not isinstance(policies[0], LLMPolicy):
            return
        newest = LLMPolicy.newest()
        if newest and id(newest) not in map(id, policies) and newest.cfg is self.cfg:
            self._warn("This chain trains an earlier LLMPolicy than the one made last. For that, build it again.")
        if keys := [key for key in changes(policies[0].cfg, self.cfg) if key.startswith((*POLICY_KEYS, "train."))]:
            self._warn(f"The policy has its own, earlier {', '.join(keys)}. For the new, make the policy again.")

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


def _middleware_of(chain: Sequence[Step]) -> list[Middleware]:
    return [step for step in walk(chain) if isinstance(step, Middleware)]


def _takes_over_state(step: Middleware) -> bool:
    """Only these are remembered, as others may hold a policy."""
    return type(step).go_on_from is not Middleware.go_on_from


def _used_policies(steps: list[Middleware]) -> list[Any]:
    """The policies that sample or are saved, for a chain that trains by a function of the user's."""
    users = [step for step in steps if _is_built_in(step) and step.roles != (Role.EVALUATOR,)]
    return [step.policy for step in users if getattr(step, "policy", None) is not None]


def _is_built_in(step: Middleware) -> bool:
    """A user's own `policy` may be anything, such as a teacher."""
    return any(base.__module__.startswith("ding_llm.middleware.") for base in type(step).__mro__)


def _weak_reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _absolute(out: str) -> Path:
    return Path(out).expanduser().absolute()
