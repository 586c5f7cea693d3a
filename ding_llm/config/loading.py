"""Turns a YAML file, a mapping and `key=value` overrides into a `Config`."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

import yaml
from pydantic import BaseModel, ValidationError

from ..errors import InputError, first_line, suggest
from ..text_file import read_text
from .schema import Config, OperatorConfig, RewardEntry, TasksetEntry, WorkflowEntry, all_keys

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


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 as a string.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def load_config(source: ConfigLike = None, overrides: Iterable[str] = ()) -> Config:
    """A `Config` from another, a dict, an EasyDict or a YAML file, with `key=value` overrides on top."""
    overrides = list(overrides)
    if isinstance(source, Config) and not overrides:
        return source
    tree = _nest(_read_yaml(source) if isinstance(source, str | os.PathLike) else source or {})
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not key=value. Write, for example, train.steps=100.")
        _merge(tree, _nest({key.strip(): _parse_value(key.strip(), text)}))
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError("\n".join(_explain(each) for each in error.errors())) from None


def _read_yaml(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    try:
        tree = yaml.load(read_text(os.fspath(path), "config file"), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.{fix}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {first_line(error)}.") from None
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines, such as `seed: 1`.")
    return tree or {}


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
    if re.fullmatch(r"\d+", text):  # YAML would read 010 as octal.
        return int(text)
    try:
        return yaml.load(text, _Loader) if text else text
    except yaml.YAMLError:
        return text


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
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


def _explain(error: Any) -> str:
    place = [each for before, each in pairwise(["", *error["loc"]]) if (before, each) != ("reward", "list")]
    key, value = ".".join(map(str, place)), error["input"]
    if error["type"] == "missing":
        return f"{key} is missing. Set it."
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
