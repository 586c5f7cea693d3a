"""From the values of a sweep's keys to the settings of each run."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ding_llm._core.yaml_text import InvalidYaml, read_yaml
from ding_llm.config import load_config
from ding_llm.config.loading import parse_value
from ding_llm.config.schema import all_keys
from ding_llm.errors import InputError
from ding_llm.scrub import HIDDEN, holds_args, scrubbed

Settings: TypeAlias = dict[str, Any]
"""One value for each of some dotted keys."""
Grid: TypeAlias = dict[str, list[Any]]
"""One or more values for each of some dotted keys."""

MAX_RUNS = 1000
_QUOTES = ("'", '"')
_OPENERS = ("[", "{", *_QUOTES)
_PROSE_KEYS = ("system_prompt", "teacher_hint")


def parse_grid(words: Iterable[str]) -> Grid:
    """The values of `key=a,b` words. A comma separates values, unless it is within brackets, braces or quotes."""
    grid = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            load_config(None, [word])  # Refuses it, in the words of `ding-llm train`.
        key = key.strip()
        grid[key] = [_value(key, piece) for piece in _split(key, text)]
    return grid


def _split(key: str, text: str) -> list[str]:
    """The text of each value. No message quotes one, as it may be part of a secret."""
    if "," not in text:
        return [text]
    pieces: list[str] = []
    is_open = False
    for part in text.split(","):
        pieces.append(f"{pieces.pop()},{part}" if is_open else part)
        is_open = pieces[-1].startswith(_OPENERS) and not _is_yaml(pieces[-1])
    if len(pieces) == 1 and not is_open:
        return pieces
    if _holds_secret(key, text):
        raise secret_error(key)
    bare = [piece for piece in pieces if not piece.startswith(_OPENERS) and piece != "null"]
    may_be_prose = any(key.endswith(_PROSE_KEYS) or re.search(r"\s", piece) for piece in bare)
    if is_open or may_be_prose or "" in bare:
        raise InputError(
            f"It is not clear which commas of {key} separate values. Put no space after those, close each bracket, "
            f"""and quote text: {key}='"a, b"' is one value, and {key}='"a","b"' are two."""
        )
    return pieces


def _is_yaml(text: str) -> bool:
    try:
        read_yaml(text)
    except InvalidYaml:
        return False
    return True


def _value(key: str, text: str) -> Any:
    is_quoted = text.startswith(_QUOTES) and text.endswith(text[0]) and _is_yaml(text)
    return read_yaml(text) if is_quoted else parse_value(key, text)


def _holds_secret(key: str, value: Any) -> bool:
    for part in reversed(key.split(".")):
        value = {part: value}
    return HIDDEN in repr(scrubbed(value))


def secret_error(key: str) -> InputError:
    return InputError(
        f"{key} holds a secret and differs between runs, or has a comma in it. Secrets are not stored, so the runs "
        "could not be told apart. Write ${env:NAME} in place of each secret."
    )


def as_grid(settings: Mapping[str, Any]) -> Grid:
    """A caller's settings, in which a list, a tuple or a range holds a key's values, and anything else is one value."""
    grid = {key: list(value) if isinstance(value, list | tuple | range) else [value] for key, value in settings.items()}
    for key, values in grid.items():
        if not values:
            raise InputError(f"{key} has no values. Give it at least one.")
        if len(values) > 1 and _takes_list(key) and not all(map(_is_list, values)):
            raise InputError(
                f"Each value of {key} is a list, so put each in brackets: [a,b] is one value, and [a],[b] are two."
            )
    return grid


def _takes_list(key: str) -> bool:
    """Whether a key, also one of a task set, holds a list. A `reward` is mostly one name."""
    *parents, name = key.split(".")
    if name == "reward" or any(map(holds_args, parents)):
        return False
    fields = (field for known, field in all_keys().items() if known.rpartition(".")[2] == name)
    return any(re.search(r"\b(list|tuple)\[", repr(field.annotation)) for field in fields)


def _is_list(value: Any) -> bool:
    return value is None or isinstance(value, list | tuple) or str(value).startswith("[")


def fixed_settings(grid: Grid) -> Settings:
    """The keys that have one value."""
    return _spelled_out({key: values[0] for key, values in grid.items() if len(values) == 1})


def combinations(grid: Grid, variants: Sequence[Grid]) -> list[Settings]:
    """What each run sets beside the fixed settings: each combination of the grid, with each of each variant."""
    swept = {key: values for key, values in grid.items() if len(values) > 1}
    grids = [swept | variant for variant in variants or [{}]]
    count = sum(math.prod(map(len, axes.values())) for axes in grids)
    if count > MAX_RUNS:
        raise InputError(f"These values make {count} runs, and a sweep takes {MAX_RUNS} at a time. Give fewer.")
    runs = [
        _spelled_out(dict(zip(axes, values, strict=True)))
        for axes in grids
        for values in itertools.product(*axes.values())
    ]
    if shared := keys_of(runs) & {"out", "resume"}:
        raise InputError(f"{min(shared)} cannot differ between runs. Give it one value, before any variant.")
    return runs


def keys_of(runs: Collection[Settings]) -> set[str]:
    return {key for settings in runs for key in settings}


def _spelled_out(settings: Mapping[str, Any]) -> Settings:
    """The settings with a dotted key for each entry of a mapping, which is merged over the config's either way."""

    def entries(prefix: str, mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in mapping.items():
            if isinstance(value, Mapping):
                yield from entries(f"{prefix}{key}.", value)
            else:
                yield f"{prefix}{key}", value

    return dict(entries("", settings))
