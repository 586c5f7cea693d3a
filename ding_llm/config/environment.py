"""Secrets on their way into a config, from `${env:NAME}`, and the config on its way out without them."""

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
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(item, (*place, key))
    else:
        yield place, tree


def replaced(tree: Any, values: Mapping[Place, Any], place: Place = ()) -> Any:
    """A copy with other values in those places. What holds none of them stays the same object."""
    if place in values:
        return values[place]
    if not any(target[: len(place)] == place for target in values):
        return tree
    if isinstance(tree, Mapping):
        return {key: replaced(item, values, (*place, key)) for key, item in tree.items()}
    return [replaced(item, values, (*place, index)) for index, item in enumerate(tree)]


def expanded(tree: dict[str, Any], complete: bool) -> tuple[dict[str, Any], dict[Place, str]]:
    """The tree with the values of the variables that it names, and the text that stood in each such place."""
    typed, values, missing = {}, {}, []
    for place, text in leaves(tree):
        if not isinstance(text, str):
            continue
        key, names = ".".join(map(str, place)), REFERENCE.findall(text)
        if HIDDEN in text:
            missing.append(f"{key} held a secret, which was not stored. Give it again: '{key}={_with_variable(text)}'")
        elif unset := [name for name in names if not os.environ.get(name)]:
            missing.append(f"{key} needs the environment variable {unset[0]}, which is not set. Export it.")
        elif names:
            typed[place], values[place] = text, REFERENCE.sub(lambda match: os.environ[match[1]], text)
            learn_variable(place, text, values[place])
    if missing and complete:
        raise InputError("\n".join(missing))
    return replaced(tree, values), typed


def as_typed(cfg: Config, tree: dict[str, Any], only_secrets: bool = False) -> dict[str, Any]:
    """A dump of the config, with `${env:NAME}` back in each place that still has the value which it gave."""
    now = dict(leaves(tree))
    typed = {place: text for place, (text, value) in cfg.references.items() if place in now and now[place] == value}
    if only_secrets:
        typed = {place: _comparable(place, text, now[place]) for place, text in typed.items()}
    return dict(replaced(tree, typed))


def dumped(cfg: Config, only_secrets: bool = False) -> dict[str, Any]:
    """The config as it is stored or sent. Running that never continues a run unasked.

    With `only_secrets`, a variable that holds no secret shows a change of its value: see `_comparable`.
    """
    return dict(scrubbed(as_typed(cfg, cfg.model_dump(mode="json"), only_secrets))) | {"resume": False}


def checksum(value: Any) -> str:
    """It is short, so that a great many passwords share each one."""
    return str(zlib.crc32(str(value).encode(errors="backslashreplace")) % 65521)


def _comparable(place: Place, text: str, value: Any) -> Any:
    """In `args`, any variable may hold a secret that nothing gives away, so a checksum stands for its value."""
    if holds_secret(place, text, str(value)):
        return text
    return f"{text} (checksum {checksum(value)})" if any(map(holds_args, place)) else value


def _with_variable(text: str) -> str:
    return text.replace(HIDDEN, "${env:NAME}")
