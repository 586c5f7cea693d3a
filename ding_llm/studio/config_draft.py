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
from ding_llm.config.environment import as_typed, leaves
from ding_llm.config.schema import ROW_READERS
from ding_llm.errors import InputError
from ding_llm.scrub import scrubbed

from .config_fields import settings
from .relevance import data_kind, hidden_keys

_SETS = ("eval.sets", "data.tasksets")
_DATASET = ("data.path", "data.split", "data.subset", "data.prompt_key", "data.answer_key", "data.image_key")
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
    """What a draft comes to."""

    cfg: Config
    """The config of those values that are valid and apply."""
    hidden: set[str]
    """The keys that do not apply."""
    invalid: dict[str, str]
    """The error of each key whose value is not valid."""
    left_out: list[str]
    """The keys that are set but hidden, and the entries that are blank."""

    def as_yaml(self, hide_secrets: bool = False) -> str:
        tree = _as_given(self.cfg) | {"version": self.cfg.version}
        return as_yaml(scrubbed(tree) if hide_secrets else tree)


class Draft:
    """A config in the form. `values` holds what differs from the defaults, by dotted key and as it was typed."""

    def __init__(self, source: ConfigLike = None) -> None:
        cfg = _load(source)
        given = _as_given(cfg)
        if isinstance(source, str | os.PathLike) and _is_record(Path(source).expanduser()):
            given = scrubbed(given)  # Release 0.1.0 stored secrets.
        self.values = {key: value for key, value in _flat(given) if value != settings()[key].default}
        self.kept = hidden_keys(cfg) & self.values.keys()
        """Keys that the file sets although they do not apply. They stay in view and in the file."""
        self.scales_batch = True
        self._remembered: dict[str, dict[str, Any]] = {}
        self._learners = cfg.distributed.learners

    def get(self, key: str) -> Any:
        return self.values.get(key, settings()[key].default)

    def set(self, key: str, value: Any) -> bool:
        """Set a key, and return whether other keys have changed with it."""
        before = self.get(key)
        others = self._values_except(key)
        self.values[key] = value
        if value == settings()[key].default:
            del self.values[key]
        if key == "algorithm.name":
            self._switch(data_kind(before), data_kind(value), _DATASET, inherit=True)
        elif key == _PRIORITY_FN:
            self._switch(f"{key}={before}", f"{key}={value}", (_PRIORITY_ARGS,), inherit=False)
        elif key == "distributed.learners" and not _error(key, value):
            self._rescale(_load({key: value}).distributed.learners)
        return others != self._values_except(key)

    def resolve(self) -> Resolved:
        values = deepcopy(self.values)
        blank = _drop_blank_sets(values)
        errors, valid = {}, {}
        for key, value in values.items():
            if error := _error(key, value):
                errors[key] = error
            elif value != settings()[key].default:
                valid[key] = value
        hidden = hidden_keys(_load(valid)) - self.kept
        return Resolved(
            cfg=_load({key: value for key, value in valid.items() if key not in hidden}),
            hidden=hidden,
            invalid={key: error for key, error in errors.items() if key not in hidden},
            left_out=[key for key in settings() if key in hidden and key in values] + blank,
        )

    def _values_except(self, key: str) -> dict[str, Any]:
        return {other: value for other, value in self.values.items() if other != key}

    def _switch(self, before: str, now: str, keys: tuple[str, ...], inherit: bool) -> None:
        """Swap in the values that `keys` had under the choice `now`. A new choice may `inherit` the present ones."""
        present = {key: self.values.pop(key) for key in keys if key in self.values}
        self._remembered[before] = present
        self.values |= self._remembered.get(now, present if inherit else {})

    def _rescale(self, learners: int) -> None:
        """Keep each learner's share of a batch size that is set."""
        if self.scales_batch and learners != self._learners:
            for key in _BATCH:
                if key in self.values and not _error(key, self.values[key]):
                    per_learner = max(int(float(self.values[key])) // self._learners, 1)
                    self.values[key] = str(per_learner * learners)  # As text it stays set, even at the default.
        self._learners = learners


def save(text: str, name: str, replace: bool = False, saved_before: str = "") -> bool:
    """Write a config file, and return whether it was written.

    Without `replace`, a file that is there stays, unless it holds just `saved_before`, the text that was saved last.
    """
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
    """Load a config whose variables may be unset, as they are those of the shell that will train it."""
    return load_config(source, complete=False)


def _as_given(cfg: Config) -> dict[str, Any]:
    return as_typed(cfg, cfg.model_dump(exclude_unset=True))


def _drop_blank_sets(values: dict[str, Any]) -> list[str]:
    """Take the task sets that have no source of problems out of `values`, and return their names."""
    if _reads_rows(values) or values.get("data.workflow_key"):
        return []
    blank = []
    for key in _SETS:
        if key not in values:
            continue
        kept = []
        for index, entry in enumerate(values[key]):
            if entry.get("path") or _reads_rows(entry):
                kept.append(entry)
            else:
                blank.append(f"{key}.{index} (no path)")
        values[key] = kept
    return blank


def _reads_rows(values: Mapping[str, Any]) -> bool:
    """`WorkflowEntry.reads_rows`, of values that are not checked yet."""
    return any(values.get(key) for key in ROW_READERS)


def _is_record(path: Path) -> bool:
    """Whether this is the config that a run stored."""
    return path.name == "config.yaml" and any(path.with_name(log).exists() for log in _LOGS)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if prefix + name in settings():
            yield prefix + name, value
        else:
            yield from _flat(value, f"{prefix}{name}.")


def _error(key: str, value: Any) -> str | None:
    """Why a key cannot take a value, or None if it can."""
    for _, leaf in leaves(value):
        if isinstance(leaf, Unreadable):
            return f"{key} is not valid YAML: {leaf.cause}."
    try:
        _load({key: value})
    except InputError as error:
        return str(error)
    return None
