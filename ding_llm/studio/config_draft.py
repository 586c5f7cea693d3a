"""A config while it is being edited, and its way from and to a YAML file."""

import os
import shutil
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_llm._core.yaml_text import InvalidYaml, as_yaml, read_yaml
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.environment import as_typed
from ding_llm.errors import InputError
from ding_llm.scrub import scrubbed

from .config_fields import settings
from .relevance import data_kind, hidden_keys

_SETS = ("eval.sets", "data.tasksets")
_DATASET = ("data.path", "data.split", "data.subset", "data.prompt_key", "data.answer_key")
_PRIORITY_FN, _PRIORITY_ARGS = "buffer.replay.priority_fn", "buffer.replay.priority_fn_args"
_LOGS = ("metrics.jsonl", "evals.jsonl")
_BATCH = ("train.groups_per_batch", "train.rows_per_batch")


@dataclass(frozen=True)
class Unreadable:
    """Text that was to be YAML. It stays as typed until it is corrected."""

    text: str
    cause: str


def from_yaml(text: str) -> Any:
    try:
        return read_yaml(text)
    except InvalidYaml as error:
        return Unreadable(text, str(error))


@dataclass(frozen=True)
class Resolved:
    cfg: Config
    """Of the values that are valid and apply."""
    hidden: set[str]
    invalid: dict[str, str]
    """Why, by key."""
    left_out: list[str]
    """What is set, but hidden or blank."""

    def as_yaml(self, hide_secrets: bool = False) -> str:
        tree = _as_given(self.cfg) | {"version": self.cfg.version}
        return as_yaml(scrubbed(tree) if hide_secrets else tree)


class Draft:
    """`values` holds what differs from the defaults, by dotted key and as it was typed."""

    def __init__(self, source: ConfigLike = None) -> None:
        cfg = _load(source)
        given = dict(_flat(_as_given(cfg)))
        if isinstance(source, str | os.PathLike) and _is_record(Path(source).expanduser()):
            given = dict(_flat(scrubbed(_as_given(cfg))))  # Release 0.1.0 stored secrets.
        self.values = {key: value for key, value in given.items() if value != settings()[key].default}
        self.kept = hidden_keys(cfg) & self.values.keys()
        """Keys that the file sets although they do not apply. They stay in view and in the file."""
        self.scales_batch = True
        self._remembered: dict[str, dict[str, Any]] = {}
        self._learners = cfg.distributed.learners

    def get(self, key: str) -> Any:
        return self.values.get(key, settings()[key].default)

    def set(self, key: str, value: Any) -> bool:
        """Returns whether other keys have changed with it."""
        before, others = self.get(key), {name: each for name, each in self.values.items() if name != key}
        self.values[key] = value
        if value == settings()[key].default:
            del self.values[key]
        if key == "algorithm.name":
            self._switch(data_kind(before), data_kind(value), _DATASET, inherit=True)
        elif key == _PRIORITY_FN:
            self._switch(f"{key}={before}", f"{key}={value}", (_PRIORITY_ARGS,), inherit=False)
        elif key == "distributed.learners" and not _fault(key, value):
            self._rescale(_load({key: value}).distributed.learners)
        return others != {name: each for name, each in self.values.items() if name != key}

    def resolve(self) -> Resolved:
        values, blank = deepcopy(self.values), []
        if not (values.get("env") or values.get("workflow") or values.get("data.workflow_key")):
            for key in values.keys() & set(_SETS):
                named = [bool(each.get("path") or each.get("env") or each.get("workflow")) for each in values[key]]
                blank += [f"{key}.{place} (no path)" for place, has_source in enumerate(named) if not has_source]
                values[key] = [each for each, has_source in zip(values[key], named, strict=True) if has_source]
        faults = {key: fault for key, value in values.items() if (fault := _fault(key, value))}
        valid = {key: value for key, value in values.items() if key not in faults and value != settings()[key].default}
        hidden = hidden_keys(_load(valid)) - self.kept
        return Resolved(
            _load({key: value for key, value in valid.items() if key not in hidden}),
            hidden,
            {key: fault for key, fault in faults.items() if key not in hidden},
            [key for key in settings() if key in hidden and key in values] + blank,
        )

    def _switch(self, before: str, now: str, keys: tuple[str, ...], inherit: bool) -> None:
        """Each choice has its own values for `keys`. A new one begins with the present ones, or with none."""
        present = self._remembered[before] = {key: self.values.pop(key) for key in keys if key in self.values}
        self.values |= self._remembered.get(now, present if inherit else {})

    def _rescale(self, learners: int) -> None:
        for key in _BATCH:
            if self.scales_batch and learners != self._learners and not _fault(key, self.values.get(key, 0)):
                size = int(float(self.values[key]))
                self.values[key] = str(max(size // self._learners, 1) * learners)  # Still set, even if the default.
        self._learners = learners


def save(text: str, name: str, replace: bool = False, saved_before: str = "") -> bool:
    """Returns False, and writes nothing, if that would replace unasked a file that holds more than `saved_before`."""
    if Path(name).suffix.lower() not in (".yaml", ".yml") or "\0" in name:
        raise InputError(f"{name!r} is no name for a config. End it in .yaml.")
    path = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        if _is_record(path):
            raise InputError(f"{name} is the record of a run. Choose another name.")
        if path.exists() and not replace and path.read_bytes() not in (text.encode(), saved_before.encode()):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")  # A write that fails leaves the old file whole.
        try:
            partial.touch()
            if path.exists():
                shutil.copymode(path, partial)
            partial.write_bytes(text.encode())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Choose another name.") from None
    return True


def _load(source: ConfigLike) -> Config:
    """The variables that a config names are those of the shell that will train it."""
    return load_config(source, complete=False)


def _as_given(cfg: Config) -> dict[str, Any]:
    return as_typed(cfg, cfg.model_dump(exclude_unset=True))


def _is_record(path: Path) -> bool:
    return path.name == "config.yaml" and any(path.with_name(log).exists() for log in _LOGS)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if prefix + name in settings():
            yield prefix + name, value
        else:
            yield from _flat(value, f"{prefix}{name}.")


def _fault(key: str, value: Any) -> str | None:
    if unreadable := next(_unreadable(value), None):
        return f"{key} is not valid YAML: {unreadable.cause}."
    try:
        _load({key: value})
    except InputError as error:
        return str(error)
    return None


def _unreadable(value: Any) -> Iterator[Unreadable]:
    if isinstance(value, Unreadable):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _unreadable(each)
