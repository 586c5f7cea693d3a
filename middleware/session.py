"""The run that a notebook's kernel has under way. It lasts as long as its policy, whatever cells are rerun."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ding_llm.config import Config
from ding_llm.config.changes import flat
from ding_llm.errors import InputError
from ding_llm.framework import Context, task
from ding_llm.framework.chain import flatten
from ding_llm.framework.reruns import kind_of
from ding_llm.log import logger
from ding_llm.policies import LLMPolicy
from ding_llm.run_folder import RunFolder, check_unused, dumped

# A policy reads these when it is made or loads, so changing them under it would have no effect, or half of one.
_OF_THE_POLICY = (
    *("model.", "lora.", "critic.", "algorithm.", "vllm.", "distributed.", "rollout.engine"),
    *("rollout.max_concurrent_samples", "train.betas", "train.weight_decay", "train.activation_checkpointing"),
)


class Session:
    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self._configs = [cfg]
        self._asked, self._has_out = _path(cfg.out), "out" in cfg.model_fields_set
        self._names = {self._asked}
        """All paths by which a cell may mean this run's folder."""
        self._forget_run()
        self.folder = RunFolder(cfg) if cfg.resume else self._free_folder()

    def _forget_run(self) -> None:
        self._policies: list[Any] = []
        self._members: list[Any] = []
        self._ctx: Context | None = None
        self._runs = 0
        self._saved_in: set[Path] = set()
        self._warned: set[str] = set()

    def takes(self, cfg: Config) -> bool:
        """Whether `cfg` is this run's, from a cell that was run again. If so, its changes are made."""
        same = _path(cfg.out) in self._names if "out" in cfg.model_fields_set else not self._has_out
        if not same:
            return False
        changes = _changes(self.cfg, cfg)
        if bound := [key for key in changes if key.startswith((*_OF_THE_POLICY, "resume"))]:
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

    @property
    def has_begun(self) -> bool:
        return self.folder.is_written or self._ctx is not None

    def owns(self, folder: Path) -> bool:
        return folder in self._names or folder in self._saved_in

    def place(self, folder: Path, names: Iterable[str]) -> Path:
        """Where a middleware that was given `folder` may write `names`."""
        if folder in self._names:
            return _path(self.cfg.out)
        if folder not in self._saved_in:
            check_unused(folder, names)
            self._saved_in.add(folder)
        return folder

    def before_run(self, chain: Sequence[Any]) -> bool:
        """Let the chain go on where the last one stopped, if it has its policy. False if it has no part in the run."""
        members = list(_members(chain))
        policies = [each._policy for each in members if getattr(each, "_trains", False)]
        if not policies and not any(hasattr(each, "_join") for each in members):
            return False
        is_new = policies and self._policies and not set(map(id, policies)) & set(map(id, self._policies))
        if is_new or (self._ctx is not None and not self.folder.is_intact):
            self._begin_again(resumes=any(getattr(each, "_resume", False) for each in members))
        for each in members:
            getattr(each, "_join", lambda *_: None)(self, self._ctx is not None)
        self._check(policies)
        task.progress.runs = max(task.progress.runs, self._runs)
        if self._ctx is not None:
            self._go_on(members)
        kinds = set(map(kind_of, members))  # A chain that only evaluates must not cost the place in the data.
        self._members = members + [each for each in self._members if kind_of(each) not in kinds]
        self._policies = policies or self._policies
        return True

    def after_run(self) -> None:
        self._runs = task.progress.runs
        if task._last_run_ctx is not None:
            self._ctx = task.ctx

    def _begin_again(self, resumes: bool) -> None:
        if task.ctx.total_step and task._last_run_ctx is not None and self.folder.is_intact:
            raise InputError("This chain has a new policy in the middle of a run. Build it again from task.start.")
        self._forget_run()
        if not resumes:
            self.folder.move_to(self._free_folder())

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

    def _go_on(self, members: list[Any]) -> None:
        assert self._ctx is not None
        if task._last_run_ctx is None:
            last, own = self._ctx.renew(), {each.name for each in fields(task.ctx)}
            for name in last._kept | {"total_step"}:
                if last.has_attr(name) and (name in own or not task.ctx.has_attr(name)):
                    setattr(task.ctx, name, getattr(last, name))
            task.ctx.keep(*last._kept)
        earlier = defaultdict(list)
        for each in self._members:
            if not any(each is member for member in members):
                earlier[kind_of(each)].append(each)
        for each in members:
            if hasattr(each, "_go_on_from") and earlier[kind_of(each)] and id(each) not in map(id, self._members):
                each._go_on_from(earlier[kind_of(each)].pop(0))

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


def _path(out: str) -> Path:
    return Path(out).expanduser().absolute()


def _members(chain: Iterable[Any]) -> Iterator[Any]:
    for each in flatten(chain):
        yield each
        yield from _members(getattr(each, "_inner", ()))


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
