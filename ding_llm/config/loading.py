"""Turns a YAML or JSON file, a mapping and `key=value` overrides into a `Config`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ding_llm._core.text_file import read_text
from ding_llm._core.yaml_text import InvalidYaml, read_run_config, read_yaml
from ding_llm.errors import InputError
from ding_llm.scrub import scrub, scrubbed

from .environment import expanded, leaves
from .mistakes import explain
from .places import is_run_config, relocated, started_in
from .schema import Config, Place, Reference, all_keys

ConfigLike: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def load_config(
    source: ConfigLike = None, overrides: Iterable[str | Mapping[str, Any]] = (), *, complete: bool = True
) -> Config:
    """A `Config` from another, a dict, an EasyDict, or a YAML or JSON file, with `key=value` overrides on top.

    A config that is only looked at need not be `complete`: secrets that were not stored, and unset variables, may stay.
    """
    changes = [_parse_override(override) if isinstance(override, str) else _nest(override) for override in overrides]
    if isinstance(source, Config) and not changes:
        return source
    earlier_references = source.references if isinstance(source, Config) else {}
    out = next((change["out"] for change in reversed(changes) if change.get("out")), None)
    tree = read_tree(source, out if isinstance(out, str) else None)
    for change in changes:
        _merge(tree, change)
    scrubbed(tree)  # From here on, every message is without this config's secrets.
    tree, typed = expanded(tree, complete)
    try:
        cfg = Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(explain(error, typed)) from None
    cfg.references.update(earlier_references | _references(cfg, typed))
    return cfg


def read_tree(source: ConfigLike, out: str | None = None) -> dict[str, Any]:
    """The nested keys and values of a source, none of them checked yet. `out` is a run folder in place of its own."""
    if isinstance(source, str | os.PathLike):
        source = _read_file(source, out)
    return dict(_nest(source or {}))


def _references(cfg: Config, typed: dict[Place, str]) -> dict[Place, Reference]:
    """Where the value of each `${env:NAME}` text lies in the validated config.

    That may be deeper than the text, as validation makes a list of one name, and an entry of a reward's name.
    """
    references = {}
    for typed_place, text in typed.items():
        tree = cfg.model_dump(exclude_unset=True)
        below = [(place, value) for place, value in leaves(tree) if place[: len(typed_place)] == typed_place]
        if len(below) == 1:
            place, value = below[0]
            references[place] = Reference(text, value)
    return references


def _read_file(path: str | os.PathLike[str], out: str | None) -> Mapping[str, Any]:
    """The tree in a config file. The paths of a run's own file are made to fit the current directory and `out`."""
    text = read_text(os.fspath(path), "config file")
    file = Path(path).expanduser()
    try:
        tree = parse_text(text, is_json=file.suffix.lower() == ".json")
        if is_run_config(tree, file):
            folder = file.parent
            return relocated(read_run_config(text), folder, started_in(folder), Path(out) if out else None)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except InvalidYaml as error:
        where = f"{path}, line {error.line}" if error.line else path
        raise InputError(f"{where}: not valid YAML: {error}.") from None
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `seed: 1`.")
    return tree or {}


def parse_text(text: str, is_json: bool = False) -> Any:
    """Parse as JSON, or else as YAML. A YAML parser alone would refuse some JSON, such as tabs and escaped emoji."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=float if is_json else str)
    except (json.JSONDecodeError, RecursionError):
        if is_json and text.strip():
            raise
    return read_yaml(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in pairs:
        if key in tree:
            raise InputError(f"The config key {key!r} is given twice. Remove one.")
        tree[key] = value
    return tree


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        # What follows a colon may be a secret, typed as in a file.
        shown = re.sub(r"(?s)(_args\.[^: ]*|\.args\.[^: ]*)[: ].*", r"\1 ...", scrub(override))
        raise InputError(f"{shown!r} is not key=value. Write, for example, train.steps=100.")
    return dict(_nest({key.strip(): parse_value(key.strip(), text)}))


def parse_value(key: str, text: str) -> Any:
    """The value of `key=text` on a command line."""
    if text in ("null", "None"):
        return None
    # Text stays as typed: out=007 is no number, and a system prompt may hold a colon.
    field = all_keys().get(key)
    takes_text_or_list = key in ("reward", "rollout.stop", "agent_command")
    if takes_text_or_list and not text.startswith("["):
        return text
    if field is not None and _takes_text(field) and not takes_text_or_list:
        return text
    is_collection = text.lstrip().startswith(("[", "{"))
    try:
        value = parse_text(text)
    except InvalidYaml as error:
        if is_collection and field is not None:
            raise InputError(f"The value of {key} is not valid YAML: {error}.") from None
        return text
    # On a command line, `#` begins no comment, and `&` or `!` no anchor or tag.
    has_markup = re.search(r"(^|\s)#|^[&!|>]|^---", text) and not is_collection and text[0] not in "'\""
    return text if has_markup or not text else value


def _takes_text(field: FieldInfo) -> bool:
    """Whether a key holds a string or a list of names, and no mapping or entries."""
    annotation = repr(field.annotation)
    return "str" in annotation and not re.search("dict|Config|Entry", annotation)


def _nest(source: Any) -> Any:
    """Plain nested dicts, with dotted keys spelled out."""
    if isinstance(source, BaseModel):
        return source.model_dump()
    if not isinstance(source, Mapping):
        return source
    tree: dict[str, Any] = {}
    for key, value in source.items():
        head, dot, rest = str(key).strip().partition(".")
        _merge(tree, {head: _nest({rest: value} if dot else value)})
    return tree


def _merge(tree: dict[str, Any], other: dict[str, Any]) -> None:
    for key, value in other.items():
        tree[key] = _merged(key, tree.get(key), value)


def _merged(key: str, old: Any, new: Any) -> Any:
    """`new` laid over `old`. A number in a dotted key picks an entry of a list, as in `reward.0.args.api_key`."""
    if isinstance(new, dict) and isinstance(old, dict):
        merged = dict(old)
        _merge(merged, new)
        return merged
    if isinstance(new, dict) and isinstance(old, list | tuple) and new and all(map(str.isdecimal, new)):
        entries = list(old)
        for index, entry in new.items():
            if int(index) >= len(entries):
                raise InputError(f"{key} has no entry {index}. Its {len(entries)} are counted from 0.")
            entries[int(index)] = _merged(f"{key}.{index}", entries[int(index)], entry)
        return entries
    return new
