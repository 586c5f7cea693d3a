"""Begins a run from another run's checkpoint.

The new folder gets a copy of the checkpoint, without the state that would undo the fork's own settings. From there, the
run resumes as any other does.
"""

import json
import os
import random
import shutil
from collections.abc import Collection, Mapping
from math import inf
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ding_llm.config import Config
from ding_llm.config.changes import differences, flat, may_change
from ding_llm.config.environment import dumped
from ding_llm.config.places import STORE_KEYS
from ding_llm.config.schema import covers
from ding_llm.errors import InputError
from ding_llm.framework import random_state
from ding_llm.policies.presets import max_refills
from ding_llm.runs.settings import FORKED
from ding_llm.storage import loop_format
from ding_llm.storage.checkpoints import Checkpoints, verified_digest

from .evaluation import FOLLOWERS, evaluation_settings

# The checkpoint holds weights, moments, a position in the data or waiting groups that fit only its own values of these.
_FIXED = (
    *("model.path", "model.train_vision", "model.frozen_dtype", "lora", "critic.path", "train.optimizer"),
    *("data", "buffer", "distributed.max_staleness"),
)
_FREE = (
    *(*STORE_KEYS, "buffer.name", "buffer.operators", "buffer.max_staleness"),
    *("data.system_prompt", "data.chat_template_kwargs"),
)
_LOSS_KEYS = ("algorithm.name", "algorithm.loss", "algorithm.loss_args")
_ADVANTAGE_KEYS = ("algorithm.name", "algorithm.advantage", "algorithm.advantage_args")
_REFILLED = ("problem_fetcher", "rollout_collector", "reward_mapper")
"""The children of `group_refiller`, in their order."""
_FETCHERS = ("problem_fetcher", "rollout_replayer", "offline_data_fetcher")
_EVALUATORS = ("interaction_evaluator", "offline_evaluator")


class Source:
    """A checkpoint to fork from. Nothing in its run's folder is ever written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digest = verified_digest(folder)
        self._loop = loop_format.read(folder)
        self._config = self._loop["config"]
        parts = self._loop["task"]["middleware"]
        if refiller := parts.pop("group_refiller", None):
            parts |= {_REFILLED[int(index)]: state for index, state in refiller.items() if int(index) < len(_REFILLED)}
        self._parts: dict[str, Any] = parts
        """The state of each middleware, by its name."""
        if self._config and "log" not in self._config:
            raise InputError(f"Release 0.1.0 saved {folder}. Resume its run for a step, and fork from there.")
        is_one_loop = not self._loop["tasks"] and not self._loop["task"]["progress"]["runs"]
        if not (self._config and is_one_loop and self._trainer_state() and parts.keys() & set(_FETCHERS)):
            raise InputError(
                f"{folder} is of a script whose chain is not that of `ding-llm train`, so its state does not fit. "
                "Sweep with model.path set to its saved model."
            )

    @classmethod
    def find(cls, path: Path, sweep_folder: Path) -> Self:
        """The checkpoint at `path`, or the newest of the run there."""
        folder = Checkpoints(path / "checkpoints").newest_resumable() or path
        run = folder.parents[1] if folder.parent.name == "checkpoints" else folder
        if sweep_folder.resolve().is_relative_to(run.resolve()):
            raise InputError(f"{sweep_folder} lies in {run}, which a fork leaves as it is. Choose another `out`.")
        return cls(folder)

    @property
    def identity(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "digest": self.digest, "train_iter": self._loop["train_iter"]}

    def check_config(self, cfg: Config) -> None:
        """Refuse settings that the checkpoint's state does not fit, or would override."""
        before = flat(self._config)
        if "sql" in (before["buffer.storage_type"], cfg.buffer.storage_type):
            raise InputError("A SQL buffer's groups are not in the checkpoint, so a run with one cannot be forked.")
        fixed = list(_FIXED)
        if cfg.algorithm.kl_penalty_target and before["algorithm.kl_penalty_coef"]:  # It has been adapted since.
            fixed.append("algorithm.kl_penalty_coef")
        changes = self._changes(cfg)
        refused = [key for key in changes if covers(fixed, key) and not covers(_FREE, key) and not may_change(key)]
        if refused:
            raise InputError(
                f"A fork of {self.folder} cannot change {'; '.join(changes[key] for key in refused)}. "
                "Undo that, or sweep without --fork."
            )

    def check_data(self, cfg: Config, training: str, held_out: str | None) -> None:
        """Refuse data whose fingerprints are not the checkpoint's, and a run that would have no step left."""
        saved = [self._parts[name].get("fingerprint") for name in _FETCHERS if name in self._parts]
        evaluated = [self._parts[name].get("fingerprint") for name in _EVALUATORS if name in self._parts]
        if training not in saved or (evaluated and self._evaluates_alike(cfg) and held_out not in evaluated):
            raise InputError(f"Its data is not that of {self.folder}, from whose position it goes on. Use the same.")
        done = self._loop["task"]["progress"]["steps"]
        steps = cfg.train.steps
        if steps is not None and steps <= done:
            raise InputError(
                f"It ends after {steps} steps, and {self.folder} has made {done}, which count too. "
                "Raise train.steps or data.epochs."
            )

    def copy_to(self, cfg: Config) -> None:
        """Write the checkpoint and the logs up to it into `cfg.out`, as if that run had come so far by itself."""
        folder = Path(cfg.out)
        folder.mkdir(parents=True, exist_ok=True)
        changes = self._changes(cfg)
        task = self._loop["task"]
        task["progress"]["ended"] = False
        if not self._evaluates_alike(cfg):
            self._forget_evaluations()
        self._begin_outputs(folder)
        self._forget_changed_parts(changes)
        if "seed" in changes:
            _forget_random_streams(self._parts)
            task["random"] = _seeded_global_streams(cfg.seed)
        if max_refills(cfg) and "problem_fetcher" in self._parts:
            children = {str(index): self._parts.pop(name, None) for index, name in enumerate(_REFILLED)}
            self._parts["group_refiller"] = {index: state for index, state in children.items() if state}
        loop = self._loop | {"config": dumped(cfg, only_secrets=True) | {"started_in": os.getcwd()}}
        name = f"iteration_{loop['train_iter']}"
        Checkpoints(folder / "checkpoints").save_copy(name, self.folder, loop_format.Encoded(loop))

    def _changes(self, cfg: Config) -> dict[str, str]:
        return differences(self._config, dumped(cfg, only_secrets=True) | {"out": str(self.folder.parents[1])})

    def _evaluates_alike(self, cfg: Config) -> bool:
        before, now = evaluation_settings(self._config), evaluation_settings(dumped(cfg, only_secrets=True))
        changes = self._changes(cfg)  # It knows another spelling of a path for the same.
        for name in FOLLOWERS:  # The sweep has spelled these out.
            if before.get(f"eval.{name}") is None and now.get(f"eval.{name}") == self._config["rollout"][name]:
                changes.pop(f"eval.{name}", None)
        return not any(before.get(key) != now.get(key) for key in changes)

    def _forget_evaluations(self) -> None:
        """Begin the held-out scores at the fork, as the source's mean something else."""
        self._loop["task"]["context"] |= {"last_eval_iter": -1, "last_eval_value": -inf}
        for name in _EVALUATORS:
            self._parts.pop(name, None)
        for name, sizes in self._parts.get("jsonl_logger", {}).items():
            if name.startswith("eval"):
                sizes.clear()

    def _trainer_state(self) -> dict[str, Any] | None:
        states = [self._parts.get("multistep_trainer", {}), *self._parts.get("OffPolicyLearner", {}).values()]
        return next((state for state in states if "last_logged" in state), None)

    def _begin_outputs(self, folder: Path) -> None:
        """Copy the logs up to the checkpoint, but not those of replies. All other outputs begin at the fork."""
        for sizes in self._parts.get("jsonl_logger", {}).values():
            for name, size in list(sizes.items()):
                log = self.folder.parents[1] / Path(name).name
                if "rollouts" in name or not log.is_file():
                    del sizes[name]
                else:
                    shutil.copyfile(log, folder / log.name)
                    os.truncate(folder / log.name, min(size, log.stat().st_size))
        for name in self._parts.keys() & {"online_logger", "offline_logger"}:
            self._parts[name]["sizes"] = {}
        if operators := self._parts.get("experience_operators"):
            operators["log"] = None
        for store in self._parts.get("OffPolicyLearner", {}).get("0", {}).values():
            store.pop("copy", None)
        self._parts["CkptSaver"] = {"last_saved": self._parts["CkptSaver"]["last_saved"], "best": -inf}

    def _forget_changed_parts(self, changed: Collection[str]) -> None:
        """Have each part whose settings differ begin afresh, as its saved state is another's."""
        helpers = (self._trainer_state() or {})["helpers"]  # By their place in `LLMPolicy.stateful_parts`.
        if any(key in changed for key in _LOSS_KEYS):
            helpers.pop("0", None)
        if any(key in changed for key in _ADVANTAGE_KEYS):
            helpers.pop("1", None)
            self._parts.get("advantage_estimator", {}).clear()
        if "reward" in changed:
            self._parts.get("reward_mapper", {}).clear()
        if "buffer.operators" in changed and "experience_operators" in self._parts:
            self._parts["experience_operators"]["operators"] = {}


def _forget_random_streams(state: dict[str, Any]) -> None:
    """Drop the saved streams of advantage and priority functions, which then start from the fork's seed."""
    for name, part in list(state.items()):
        if not isinstance(part, dict):
            continue
        if part.keys() != {"rng"}:
            _forget_random_streams(part)
        elif name == "priority_fn":
            part.clear()
        else:
            del state[name]


def _seeded_global_streams(seed: int) -> dict[str, Any]:
    """The state of the global random streams, which users' code may draw from, for a new seed."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)
    return random_state.capture()


def begin_fork(identity: Mapping[str, Any], cfg: Config) -> None:
    """Make `cfg.out` a fork of the checkpoint, unless it is one already."""
    note = Path(cfg.out, FORKED)
    if note.exists():
        return
    source = Source(Path(identity["folder"]))
    if source.digest != identity["digest"]:
        raise InputError(f"{source.folder} has been replaced since the sweep began. Fork from one that is kept.")
    source.copy_to(cfg)
    note.write_text(json.dumps(identity) + "\n")  # Last, so that a folder which has it needs no new copy.


def remove_copy(identity: Mapping[str, Any], folder: Path) -> None:
    """Free the disk of a finished fork's first checkpoint."""
    Checkpoints(folder / "checkpoints").remove(f"iteration_{identity['train_iter']}")
