"""Reads `${env:NAME}` into a config, and dumps a config without its secrets."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ding_llm.errors import InputError
from ding_llm.scrub import HIDDEN, REFERENCE, holds_args, holds_secret, learn_variable, scrubbed

from .schema import Config, Place

CHECKSUM = re.compile(r" \(checksum (\d+)\)$")


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each value of nested mappings and lists that is neither, with the keys and indices that lead to it."""
    if isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from leaves(item, (*place, key))
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, (*place, index))
    else:
        yield place, tree


def _with_values(tree: Any, values: Mapping[Place, Any], place: Place = ()) -> Any:
    """A copy of a tree with other values in those places. What holds none of them stays the same object."""
    if place in values:
        return values[place]
    if not any(target[: len(place)] == place for target in values):
        return tree
    if isinstance(tree, Mapping):
        return {key: _with_values(item, values, (*place, key)) for key, item in tree.items()}
    return [_with_values(item, values, (*place, index)) for index, item in enumerate(tree)]


def expanded(tree: dict[str, Any], complete: bool) -> tuple[dict[str, Any], dict[Place, str]]:
    """The tree with the values of the variables that it names, and the text that stood in each such place.

    If it must be `complete`, an unset variable or a secret that was not stored is an error.
    """
    typed: dict[Place, str] = {}
    values: dict[Place, str] = {}
    missing = []
    for place, text in leaves(tree):
        if not isinstance(text, str):
            continue
        key = ".".join(map(str, place))
        names = REFERENCE.findall(text)
        unset = [name for name in names if not os.environ.get(name)]
        if HIDDEN in text:
            example = text.replace(HIDDEN, "${env:NAME}")
            missing.append(f"{key} held a secret, which was not stored. Give it again: '{key}={example}'")
        elif unset:
            missing.append(f"{key} needs the environment variable {unset[0]}, which is not set. Export it.")
        elif names:
            typed[place] = text
            values[place] = REFERENCE.sub(lambda match: os.environ[match[1]], text)
            learn_variable(place, text, values[place])
    if missing and complete:
        raise InputError("\n".join(missing))
    return _with_values(tree, values), typed


def as_typed(cfg: Config, tree: dict[str, Any], only_secrets: bool = False) -> dict[str, Any]:
    """A dump of the config, with `${env:NAME}` back in each place that still has the value which it gave."""
    current = dict(leaves(tree))
    typed = {}
    for place, (text, value) in cfg.references.items():
        if place in current and current[place] == value:
            typed[place] = _comparable(place, text, current[place]) if only_secrets else text
    return dict(_with_values(tree, typed))


def dumped(cfg: Config, only_secrets: bool = False) -> dict[str, Any]:
    """The config as it is stored or sent: without secrets, and with `resume` off, so that it continues no run unasked.

    With `only_secrets`, a variable that holds no secret shows a change of its value: see `_comparable`.
    """
    tree = as_typed(cfg, cfg.model_dump(mode="json"), only_secrets)
    return dict(scrubbed(tree)) | {"resume": False}


def checksum(value: Any) -> str:
    """A checksum so short that a great many passwords share it, and so it gives none away."""
    return str(zlib.crc32(str(value).encode(errors="backslashreplace")) % 65521)


def _comparable(place: Place, text: str, value: Any) -> Any:
    """What a checkpoint stores of a variable, so that a resumed run can tell whether it has changed."""
    if holds_secret(place, text, str(value)):
        return text
    if any(map(holds_args, place)):  # There, any variable may hold a secret that nothing gives away.
        return f"{text} (checksum {checksum(value)})"
    return value
