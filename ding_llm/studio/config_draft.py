"""A config while it is being edited. It may hold anything that was typed or loaded, right or wrong."""

import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_llm._core.yaml_text import InvalidYaml, as_yaml
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.environment import as_typed, leaves
from ding_llm.config.loading import parse_text, read_tree
from ding_llm.config.schema import ROW_READERS
from ding_llm.errors import InputError
from ding_llm.scrub import scrubbed

from .config_fields import settings
from .config_file import is_record
from .config_memory import Memory
from .relevance import hidden_keys

_SETS = ("eval.sets", "data.tasksets")
_BATCH = ("train.groups_per_batch", "train.rows_per_batch")


@dataclass(frozen=True)
class Unreadable:
    """Text that was to be YAML. It stays as typed until it is corrected."""

    text: str
    cause: str


def from_yaml(text: str) -> Any:
    try:
        return parse_text(text)
    except (InvalidYaml, InputError) as error:
        return Unreadable(text, str(error).removesuffix("."))


@dataclass(frozen=True)
class Resolved:
    """What a draft comes to."""

    cfg: Config
    """The config of those values that are valid and apply."""
    hidden: set[str]
    """The keys that do not apply."""
    invalid: dict[str, str]
    """The error of each value that is not valid, by its place: a key, or an entry's field such as `reward.1.args`."""
    left_out: list[str]
    """The keys that are set but hidden, and the entries that are blank."""
    places: dict[str, str]
    """For each task set of `cfg`, its place in the draft, which also has the blank ones."""

    def as_yaml(self, hide_secrets: bool = False) -> str:
        tree = _as_given(self.cfg) | {"version": self.cfg.version}
        return as_yaml(scrubbed(tree) if hide_secrets else tree)


class Draft:
    """A config in the form. `values` holds what is set, by dotted key and as it was typed."""

    def __init__(self, source: ConfigLike = None) -> None:
        tree = read_tree(source)
        if isinstance(source, str | os.PathLike) and is_record(Path(source).expanduser()):
            tree = scrubbed(tree)  # Release 0.1.0 stored secrets.
        self.values: dict[str, Any] = {}
        self.unknown: dict[str, Any] = {}
        """What the file has under keys that the config lacks."""
        for key, value in _flat(tree):
            self._take(key, value)
        cfg = _load({key: value for key, value in self.values.items() if not _errors(key, value)})
        self.kept = hidden_keys(cfg) & self.values.keys() if self.values else set()
        """Keys that the file sets although they do not apply. They stay in view and in the file."""
        self.scales_batch = True
        self.memory = Memory(self.values)
        self._learners = cfg.distributed.learners

    def get(self, key: str) -> Any:
        return self.values.get(key, settings()[key].default)

    def set(self, key: str, value: Any) -> None:
        """Set a key. Others may change with it."""
        self.values[key] = value
        self._follow(key)

    def unset(self, key: str) -> None:
        self.values.pop(key, None)
        self._follow(key)

    def resolve(self) -> Resolved:
        values = {key: deepcopy(value) for key, value in self.values.items() if value != settings()[key].default}
        errors = {key: _errors(key, value) for key, value in (values | self.unknown).items()}
        valid = {key: value for key, value in values.items() if not errors[key]}
        places, blank = _drop_blank_sets(valid)
        hidden: set[str] = set()
        while True:  # A key that is left out may have made others apply.
            cfg = _load({key: value for key, value in valid.items() if key not in hidden and value != []})
            newly_hidden = hidden_keys(cfg) - self.kept - hidden
            hidden |= newly_hidden
            if not newly_hidden & valid.keys():
                break
        return Resolved(
            cfg=cfg,
            hidden=hidden,
            invalid={place: text for key in errors if key not in hidden for place, text in errors[key].items()},
            left_out=[key for key in settings() if key in hidden and key in values] + blank,
            places=places,
        )

    def _take(self, key: str, value: Any) -> None:
        """Take one key of a file: in the config's own form if it is valid, and else as it stands."""
        if _errors(key, value):
            (self.values if key in settings() else self.unknown)[key] = value
            return
        for known, given in _flat(_as_given(_load({key: value}))):
            if given != settings()[known].default:
                self.values[known] = given

    def _follow(self, key: str) -> None:
        self.memory.follow(self.values)
        if key == "distributed.learners" and not _errors(key, self.get(key)):
            self._rescale(_load({key: self.get(key)}).distributed.learners)

    def _rescale(self, learners: int) -> None:
        """Keep each learner's share of a batch size that is set."""
        if self.scales_batch and learners != self._learners:
            for key in _BATCH:
                if self.values.get(key) and not _errors(key, self.values[key]):
                    size = _load({key: self.values[key]}).value_of(key)
                    self.values[key] = max(size // self._learners, 1) * learners
        self._learners = learners


def _load(source: ConfigLike) -> Config:
    """Load a config whose variables may be unset, as they are those of the shell that will train it."""
    return load_config(source, complete=False)


def _as_given(cfg: Config) -> dict[str, Any]:
    return as_typed(cfg, cfg.model_dump(exclude_unset=True))


def _drop_blank_sets(values: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Take out the task sets that have no source of problems. Returns where the others were, and the names of those."""
    places, blank = {}, []
    all_have_source = _reads_rows(values) or values.get("data.workflow_key")
    for key in _SETS:
        kept: list[Any] = []
        for index, entry in enumerate(values.get(key, [])):
            if all_have_source or entry.get("path") or _reads_rows(entry):
                places[f"{key}.{len(kept)}"] = f"{key}.{index}"
                kept.append(entry)
            else:
                blank.append(f"{key}.{index} (no path)")
        values[key] = kept
    return places, blank


def _reads_rows(values: Mapping[str, Any]) -> bool:
    """`WorkflowEntry.reads_rows`, of values that are not checked yet."""
    return any(values.get(key) for key in ROW_READERS)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its dotted key. It goes into the config's sections, and into those that the config lacks."""
    for name, value in tree.items():
        if prefix + name in settings() or not isinstance(value, Mapping):
            yield prefix + name, value
        else:
            yield from _flat(value, f"{prefix}{name}.")


def _errors(key: str, value: Any) -> dict[str, str]:
    """Why a key cannot take a value, by the place of each mistake. It is empty if the key can."""
    errors = {}
    for inner, leaf in leaves(value):
        if isinstance(leaf, Unreadable):
            place = ".".join(map(str, (key, *inner)))
            errors[place] = f"{place} is not valid YAML or JSON: {leaf.cause}."
    if errors:
        return errors
    try:
        _load({key: value})
    except InputError as error:
        for line in str(error).splitlines():
            named = re.search(rf"{re.escape(key)}(\.\w+)*", line)
            place = named[0] if named else key
            errors[place] = f"{errors[place]}\n{line}" if place in errors else line
    return errors
