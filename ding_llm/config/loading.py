"""Turns a YAML or JSON file, a mapping and `key=value` overrides into a `Config`."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, ValidationError

from ding_llm._core.text_file import read_text
from ding_llm._core.yaml_text import InvalidYaml, read_run_config, read_yaml
from ding_llm.errors import InputError, suggest
from ding_llm.scrub import scrub, scrubbed

from .environment import expanded, leaves
from .places import is_run_config, relocated, started_in
from .schema import Config, OperatorConfig, Place, Reference, RewardEntry, TasksetEntry, WorkflowEntry, all_keys

ConfigLike: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None

# What other trainers call them, where no likeness of the names would tell.
_KNOWN_AS = {
    "learning_rate": "train.lr",
    "batch_size": "rollout.prompts_per_step",
    "num_generations": "rollout.samples_per_prompt",
    "max_completion_length": "rollout.max_new_tokens",
    "gradient_checkpointing": "train.activation_checkpointing",
}
_ENTRIES: dict[str, type[BaseModel]] = {
    "tasksets": TasksetEntry,
    "sets": TasksetEntry,
    "operators": OperatorConfig,
    "reward": RewardEntry,
    "workflows": WorkflowEntry,
}
_REFUSED_SAMPLING = {"top_p", "top_k", "min_p", "repetition_penalty"}


def load_config(source: ConfigLike = None, overrides: Iterable[str] = (), *, complete: bool = True) -> Config:
    """A `Config` from another, a dict, an EasyDict, or a YAML or JSON file, with `key=value` overrides on top.

    A config that is only looked at need not be `complete`: secrets that were not stored, and unset variables, may stay.
    """
    changes = [_parse_override(override) for override in overrides]
    if isinstance(source, Config) and not changes:
        return source
    kept = source.references if isinstance(source, Config) else {}
    if isinstance(source, str | os.PathLike):
        out = next((change["out"] for change in reversed(changes) if change.get("out")), None)
        source = _read_file(source, out if isinstance(out, str) else None)
    tree = _nest(source or {})
    for change in changes:
        _merge(tree, change)
    scrubbed(tree)  # From here on, every message is without this config's secrets.
    tree, typed = expanded(tree, complete)
    try:
        cfg = Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(scrub("\n".join(_explain(fault, typed) for fault in error.errors()))) from None
    cfg.references.update(kept | _references(cfg, typed))
    return cfg


def _references(cfg: Config, typed: dict[Place, str]) -> dict[Place, Reference]:
    """Validation makes a list of one name, and an entry of a reward's name, so a value may lie deeper than its text."""
    found = {}
    for place, text in typed.items():
        values = [pair for pair in leaves(cfg.model_dump(exclude_unset=True)) if pair[0][: len(place)] == place]
        if len(values) == 1:
            found[values[0][0]] = Reference(text, values[0][1])
    return found


def _read_file(path: str | os.PathLike[str], out: str | None) -> Mapping[str, Any]:
    text, file = read_text(os.fspath(path), "config file"), Path(path).expanduser()
    try:
        tree = _parse(text, is_json=file.suffix.lower() == ".json")
        if is_run_config(tree, file):
            folder = file.parent
            return relocated(read_run_config(text), folder, started_in(folder), Path(out) if out else None)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except InvalidYaml as error:
        raise InputError(f"{path}{f', line {error.line}' if error.line else ''}: not valid YAML: {error}.") from None
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `seed: 1`.")
    return tree or {}


def _parse(text: str, is_json: bool = False) -> Any:
    """Any JSON is YAML 1.2, but only a JSON parser takes all of it, such as tabs and escaped emoji."""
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
    return dict(_nest({key.strip(): _parse_value(key.strip(), text)}))


def _parse_value(key: str, text: str) -> Any:
    if text in ("null", "None"):
        return None
    # Text stays as typed: out=007 is no number, and a system prompt may hold a colon.
    field = all_keys().get(key)
    if key == "reward" and not text.startswith("["):
        return text
    if (
        field is not None
        and "str" in repr(field.annotation)
        and not re.search("dict|Config|Entry", repr(field.annotation))
    ):
        return text
    is_collection = text.lstrip().startswith(("[", "{"))
    try:
        value = _parse(text)
    except InvalidYaml as error:
        if is_collection and field is not None:
            raise InputError(f"The value of {key} is not valid YAML: {error}.") from None
        return text
    # On a command line, `#` begins no comment, and `&` or `!` no anchor or tag.
    has_markup = re.search(r"(^|\s)#|^[&!|>]|^---", text) and not is_collection and text[0] not in "'\""
    return text if has_markup or not text else value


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
    """A number in a dotted key picks an entry of a list, as in `reward.0.args.api_key`."""
    if isinstance(new, dict) and isinstance(old, dict):
        _merge(merged := dict(old), new)
        return merged
    if isinstance(new, dict) and isinstance(old, list | tuple) and new and all(map(str.isdecimal, new)):
        entries = list(old)
        for index, entry in new.items():
            if int(index) >= len(entries):
                raise InputError(f"{key} has no entry {index}. Its {len(entries)} are counted from 0.")
            entries[int(index)] = _merged(f"{key}.{index}", entries[int(index)], entry)
        return entries
    return new


def _explain(error: Any, typed: Mapping[Place, str]) -> str:
    place = [part for before, part in pairwise(["", *error["loc"]]) if (before, part) != ("reward", "list")]
    key, value = ".".join(map(str, place)), typed.get(tuple(place), error["input"])
    if error["type"] != "extra_forbidden":
        value = scrubbed({"args": value})["args"]
    if error["type"] == "missing":
        return f"{key} is missing. Set it."
    if error["type"] in ("model_type", "dict_type") and isinstance(value, str) and ":\xa0" in value:
        return f"In {key}, a no-break space follows a colon. Type a plain space there."
    if error["type"] == "model_type":
        example = next((each for each in all_keys() if each.startswith(f"{key}.")), None)
        if example is None:
            return f"{key}={value!r}: this must be a mapping, such as {{name: ...}} or {{path: ...}}."
        return f"{key} is a section, not a value. Set one of its keys, such as {example}."
    if error["type"] != "extra_forbidden":
        return f"{key}={value!r}: {error['msg'].removeprefix('Value error, ')}."
    if len(place) > 2 and (entry := _ENTRIES.get(place[-3])):
        return f"Unknown config key {key!r}. {suggest(str(place[-1]), entry.model_fields)}"
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key += f".{name}"
    leaf = key.rpartition(".")[2]
    if leaf in _REFUSED_SAMPLING:
        return (
            f"{key} is refused: replies would come from another distribution than the one that is trained. "
            "Lower rollout.temperature instead."
        )
    keys = list(all_keys())
    close = [_KNOWN_AS[leaf]] if leaf in _KNOWN_AS else difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.8)
    close = close or [each for each in keys if each.endswith(f".{leaf}")] or difflib.get_close_matches(key, keys)
    hint = f"Did you mean {close[0]!r}?" if close else "`ding-llm train --help` lists the keys."
    return f"Unknown config key {key!r}. {hint}"
