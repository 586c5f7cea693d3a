"""Turns pydantic's errors into messages that name the key and the fix."""

import difflib
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

from pydantic import BaseModel, ValidationError

from ding_llm.errors import suggest
from ding_llm.scrub import scrubbed

from .counterparts import counterpart_of
from .schema import NEUTRAL_SAMPLING, OperatorConfig, Place, RewardEntry, TasksetEntry, WorkflowEntry, all_keys

# What programs other than TRL and verl call these keys, where no likeness of the names would tell.
_NAMES_ELSEWHERE = {
    "batch_size": "rollout.prompts_per_step",
    "r": "lora.rank",
    **dict.fromkeys(["stop_strings", "stop_sequences"], "rollout.stop"),
    **dict.fromkeys(["thinking_budget", "thinking_token_budget"], "rollout.thinking_tokens"),
}
_KEYS_NAMED = 4
_ENTRY_TYPES: dict[str | int, type[BaseModel]] = {
    "tasksets": TasksetEntry,
    "sets": TasksetEntry,
    "operators": OperatorConfig,
    "reward": RewardEntry,
    "workflows": WorkflowEntry,
}


def explain(error: ValidationError, typed: Mapping[Place, str]) -> str:
    """A line for each mistake. `typed` has the `${env:NAME}` texts, which are shown in place of their values."""
    lines = []
    for details in error.errors():
        # Pydantic's location includes which form of `reward` it tried.
        place = tuple(part for before, part in pairwise(["", *details["loc"]]) if (before, part) != ("reward", "list"))
        value = typed.get(place, details["input"])
        if details["type"] == "extra_forbidden":
            lines += _foreign_keys(place, value) or [_unknown_key(place, value)]
        elif place == ("reward",) and isinstance(value, dict) and (foreign := _foreign_keys(place, value)):
            lines += foreign  # In verl, it is a section.
        else:
            lines.append(_bad_value(place, value, details["type"], details["msg"]))
    return "\n".join(lines)


def explain_options(error: ValidationError, where: str, known: Collection[str]) -> str:
    """The same for sampling options that were given outside the config."""
    lines = []
    for details in error.errors():
        name = str(details["loc"][0])
        if details["type"] != "extra_forbidden":
            mistake = _bad_value(details["loc"], details["input"], details["type"], details["msg"])
        elif name in NEUTRAL_SAMPLING:
            mistake = _refused(name)
        else:
            mistake = f"there is no option {name!r}. {suggest(name, known)}"
        lines.append(f"In {where}, {mistake}")
    return "\n".join(lines)


def _refused(key: str) -> str:
    neutral = NEUTRAL_SAMPLING[key.rpartition(".")[2]]
    return (
        f"{key} is refused at any value but {neutral}, as the sampler has no such option. "
        "Shape the replies with temperature, top_p, top_k or min_p."
    )


def _bad_value(place: Place, value: Any, kind: str, message: str) -> str:
    key = ".".join(map(str, place))
    value = scrubbed({"args": value})["args"]
    if kind == "missing":
        return f"{key} is missing. Set it."
    if kind in ("model_type", "dict_type") and isinstance(value, str) and ":\xa0" in value:
        return f"In {key}, a no-break space follows a colon. Type a plain space there."
    if kind != "model_type":
        return f"{key}={value!r}: {message.removeprefix('Value error, ')}."
    section_keys = [known for known in all_keys() if known.startswith(f"{key}.")]
    if section_keys:
        return f"{key} is a section, not a value. Set one of its keys, such as {section_keys[0]}."
    return f"{key}={value!r}: this must be a mapping, such as {{name: ...}} or {{path: ...}}."


def _foreign_keys(place: Place, value: Any) -> list[str]:
    """A line for each key in an unknown section, if any is TRL's or verl's. Those with the same advice share one."""
    if any(isinstance(part, int) for part in place) or place[0] == "workflows":  # An entry has keys of its own.
        return []
    lines: dict[str, list[str]] = {}
    others = []
    for key, item in _keys_within(place, value).items():
        found = counterpart_of(key)
        if found and (found.library == "verl" or key.rpartition(".")[2] not in NEUTRAL_SAMPLING):
            lines.setdefault(found.advice(), []).append(key)
        else:
            others.append((key, item))
    if not lines:
        return []
    foreign = [f"Unknown config key {_some(keys)}. {advice}" for advice, keys in lines.items()]
    return foreign + [_unknown_key((key,), item) for key, item in others]


def _keys_within(place: Place, value: Any) -> dict[str, Any]:
    """The dotted keys at and below a place, with their values."""
    if not (isinstance(value, dict) and value):
        return {".".join(map(str, place)): value}
    return {key: leaf for name, item in value.items() for key, leaf in _keys_within((*place, name), item).items()}


def _some(keys: list[str]) -> str:
    named = ", ".join(map(repr, keys[:_KEYS_NAMED]))
    return f"{named} and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else named


def _unknown_key(place: Place, value: Any) -> str:
    key = ".".join(map(str, place))
    if len(place) > 2 and place[-3] in _ENTRY_TYPES:
        return f"Unknown config key {key!r}. {suggest(str(place[-1]), _ENTRY_TYPES[place[-3]].model_fields)}"
    while isinstance(value, dict) and value:  # Of a mistyped section, name a whole key.
        name, value = next(iter(value.items()))
        key += f".{name}"
    name = key.rpartition(".")[2]
    if name in NEUTRAL_SAMPLING:
        is_neutral = value in (None, NEUTRAL_SAMPLING[name])
        return f"Unknown config key {key!r}. It changes nothing, so remove it." if is_neutral else _refused(key)
    nearest = _nearest_key(key)
    hint = f"Did you mean {nearest!r}?" if nearest else "`ding-llm train --help` lists the keys."
    return f"Unknown config key {key!r}. {hint}"


def _nearest_key(key: str) -> str | None:
    name = key.rpartition(".")[2]
    if name in _NAMES_ELSEWHERE:
        return _NAMES_ELSEWHERE[name]
    keys = list(all_keys())
    matches = (
        difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.8)
        or [known for known in keys if known.endswith(f".{name}")]
        or difflib.get_close_matches(key, keys)
    )
    return matches[0] if matches else None
