"""The run that a notebook's kernel has under way. It lasts as long as its policy, whatever cells are rerun."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from ding_llm._core.kernel import Cell, cell
from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.config.changes import flat
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, Role, task
from ding_llm.framework.chain import flatten
from ding_llm.framework.lineup import kind_of
from ding_llm.framework.undo import renewed
from ding_llm.policies import LLMPolicy
from ding_llm.storage.run_folder import RunFolder, check_unused, dumped

# A policy reads these when it is made or loads, so changing them under it would have no effect, or half of one.
_OF_THE_POLICY = (
    *("model.", "lora.", "critic.", "algorithm.", "vllm.", "distributed.", "rollout.engine"),
    *("rollout.max_concurrent_samples", "train.betas", "train.weight_decay", "train.activation_checkpointing"),
)


class _Earlier(NamedTuple):
    """A middleware of an earlier chain, and what its successor's `_go_on_from` is given."""

    member: Callable[[], Any]
    kind: Any
    legacy: Any


class Session:
    """Middleware take part through `_join(session, goes_on)`, before each run, and `_go_on_from(earlier)`.

    It holds no policy, so that a notebook can free one.
    """

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self._configs = [cfg]
        self._asked, self._has_out = _path(cfg.out), "out" in cfg.model_fields_set
        self._names = {self._asked}
        """All paths by which a cell may mean this run's folder."""
        self._init_cell = cell()
        self._members: list[Any] = []
        self._has_left = False
        """The folder is an earlier run's. It is changed only once something would write there."""
        self._forget_run()
        self.folder = RunFolder(cfg) if cfg.resume else self._free_folder()

    def _forget_run(self) -> None:
        self._policies: list[Callable[[], Any]] = []
        self._earlier: list[_Earlier] = []
        self._chain_cell: Cell | None = None
        self._start: dict[str, Any] = {}
        self._ctx: Context | None = None
        self._runs = 0
        self._saved_in: set[Path] = set()
        self._warned: set[str] = set()

    def takes(self, cfg: Config) -> bool:
        """Whether `cfg` is this run's, from a cell that was run again. If so, its changes are made."""
        now, earlier = cell(), self._init_cell
        if "out" in cfg.model_fields_set:  # A sweep in one cell has a run for each of its configs.
            same = _path(cfg.out) in self._names and (cfg is self.cfg or now != earlier)
        else:
            same = cfg is self.cfg or (not self._has_out and now is not None and now.repeats(earlier))
        if not same:
            return False
        self._init_cell = earlier if cfg is self.cfg else now
        changes = _changes(self.cfg, cfg)
        if bound := [key for key in changes if key.startswith(_OF_THE_POLICY)]:
            logger.warning("A change of %s begins a new run. Make the policy and the chain again.", ", ".join(bound))
            return False
        cfg.out = self.cfg.out
        if cfg is not self.cfg:
            _share(self.cfg, cfg)
            self._configs.append(cfg)
        if changes:
            logger.info(
                "Changed %s. Build the chain again, as some middleware read it only once.", "; ".join(changes.values())
            )
        return True

    def owns(self, folder: Path) -> bool:
        """Whether what lies there may be of this kernel's making."""
        has_begun = self.folder.is_written or self._ctx is not None or self._has_left
        return (folder in self._names and (has_begun or folder != self.folder.location)) or folder in self._saved_in

    def place(self, folder: Path, names: Iterable[str]) -> Path:
        """Where a middleware that was given `folder` may write `names`."""
        if folder in self._names:
            if self._has_left:
                self.folder.move_to(self._free_folder())
                self._has_left = False
            return _path(self.cfg.out)
        if folder not in self._saved_in:
            check_unused(folder, names)
            self._saved_in.add(folder)
        return folder

    def before_run(self, chain: Sequence[Any]) -> bool:
        """Let the chain go on where the last one stopped, if it has its policy. False if it has no part in the run."""
        members = list(_members(chain))
        policies = [each._policy for each in members if getattr(each, "_trains", False)]
        writers = [each for each in members if isinstance(each, Middleware) and hasattr(each, "_join")]
        if not policies and not writers:
            return False
        policies = policies or _policies_of(members)
        if self._ctx is not None and not self._goes_on(members, policies):
            self._forget_run()
            self._has_left = not any(getattr(each, "_resume", False) for each in members)
        for each in writers:
            each._join(self, self._ctx is not None)
        self._check(policies)
        task.progress.runs = max(task.progress.runs, self._runs)
        if task._last_run_ctx is None:
            self._carry_context()
        self._carry_members(members)
        self._policies, self._chain_cell = list(map(_weak, policies)) or self._policies, task._cell
        self._members = members
        return True

    def after_run(self) -> None:
        members, self._members, self._runs = self._members, [], task.progress.runs
        now = [
            _Earlier(weakref.ref(each), kind_of(each), each._legacy() if hasattr(each, "_legacy") else each)
            for each in members
            if hasattr(each, "_go_on_from")
        ]
        kinds = {each.kind for each in now}  # A chain that only evaluates must not cost the place in the data.
        self._earlier = now + [each for each in self._earlier if each.kind not in kinds]
        if task._last_run_ctx is not None:
            self._ctx = task.ctx

    def _goes_on(self, members: list[Any], policies: list[Any]) -> bool:
        """Otherwise the chain is another run or a next stage, and starts at step 1 as it would in a script."""
        if not self.folder.is_intact and not self._has_left:
            return False
        has_run = task._last_run_ctx is not None
        if policies and self._policies and not any(known() is each for known in self._policies for each in policies):
            if has_run and task.ctx.total_step:
                raise InputError("This chain has a new policy in the middle of a run. Build it again from task.start.")
            return False
        if has_run or (task._cell and task._cell.repeats(self._chain_cell)):
            return True
        return not self._has_left and any(getattr(each, "_is_rebuilt", False) for each in members)

    def _free_folder(self) -> RunFolder:
        for number in itertools.count(1):
            path = self._asked.with_name(f"{self._asked.name}-{number}") if number > 1 else self._asked
            check_unused(path, ())  # A place that cannot be written is still an error.
            with suppress(InputError):
                folder = RunFolder(self.cfg, path)
                break
        if path != _path(self.cfg.out):
            shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
            logger.warning("%s has another run, so this one goes to %s, which cfg.out now names.", self.cfg.out, shown)
            for each in self._configs:
                each.out = shown
        self._names.add(path)
        return folder

    def _carry_context(self) -> None:
        """A value that the cell now starts with in place of another is an edit, and stays."""
        start, before = {k: v for k, v in vars(task.ctx).items() if isinstance(v, int | float | str)}, self._start
        self._start = start
        if self._ctx is None:
            return
        last, own = renewed(self._ctx), {each.name for each in fields(task.ctx)}
        for name in last._kept | {"total_step"}:
            is_edited = name in start and name in before and start[name] != before[name]
            if last.has_attr(name) and (name in own or not task.ctx.has_attr(name)) and not is_edited:
                setattr(task.ctx, name, getattr(last, name))
        task.ctx.keep(*last._kept)

    def _carry_members(self, members: list[Any]) -> None:
        gone = [each for each in self._earlier if id(each.member()) not in map(id, members)]
        for member in members:
            if id(member) not in (id(each.member()) for each in self._earlier):
                at = next((at for at, each in enumerate(gone) if each.kind == kind_of(member)), None)
                if at is not None and hasattr(member, "_go_on_from"):
                    member._go_on_from(gone.pop(at).legacy)

    def _check(self, policies: list[Any]) -> None:
        """A cell that was run again may have left the chain with objects that the user no longer sees."""
        if policies and isinstance(policy := policies[0], LLMPolicy):
            newest = LLMPolicy._newest()
            if newest and id(newest) not in map(id, policies) and newest.cfg is self.cfg:
                self._warn("This chain trains an earlier LLMPolicy than the one made last. For that, build it again.")
            if keys := [key for key in _changes(policy.cfg, self.cfg) if key.startswith((*_OF_THE_POLICY, "train."))]:
                self._warn(f"The policy has its own, earlier {', '.join(keys)}. For the new, make the policy again.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def has_written(folder: Path, names: Iterable[str]) -> bool:
    """Whether a notebook's run has any of `names` there, so that a middleware which writes them is a rebuilt one."""
    return bool(task._session and task._session.owns(folder)) and any((folder / name).exists() for name in names)


def _policies_of(members: list[Any]) -> list[Any]:
    """Those that sample or are saved, for a chain that trains by a function of the user's."""
    used = (each for each in members if isinstance(each, Middleware) and each.roles != (Role.EVALUATOR,))
    return [policy for each in used if (policy := getattr(each, "_policy", None)) is not None]


def _weak(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _path(out: str) -> Path:
    return Path(out).expanduser().absolute()


def _members(chain: Iterable[Any]) -> Iterator[Any]:
    for each in flatten(chain):
        yield each
        if isinstance(inner := getattr(each, "_inner", None), list | tuple):  # A user's may be anything.
            yield from _members(inner)


def _changes(before: Config, now: Config) -> dict[str, str]:
    old, new = flat(dumped(before)), flat(dumped(now))
    return {key: f"{key} from {old[key]!r} to {new[key]!r}" for key in new if key != "out" and old[key] != new[key]}


def _share(held: BaseModel, given: BaseModel) -> None:
    """Give `held` the values of `given`, and `given` its sections, so that the user may go on with either."""
    for name, value in vars(given).items():
        if isinstance(value, BaseModel) and type(vars(held)[name]) is type(value):
            _share(vars(held)[name], value)
            vars(given)[name] = vars(held)[name]
        else:
            vars(held)[name] = value
    held.model_fields_set.update(given.model_fields_set)
