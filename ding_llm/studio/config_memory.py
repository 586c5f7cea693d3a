"""Keeps the values that belong to one choice apart from those of another, such as the files of each kind of data."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ding_llm._core.plugins import Registry
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS, Preset
from ding_llm.preflight.stand_ins import is_own_code

from .config_fields import settings

_SOURCE = ("data.path", "data.split", "data.subset", "data.encoding")


class _Group(NamedTuple):
    keys: tuple[str, ...]
    owner: Callable[[Mapping[str, Any]], str | None]
    """The choice that the keys belong to, in words. None while its name is mistyped, which changes nothing."""
    inherited: tuple[str, ...] = ()
    """Those that stay when a choice is made for the first time, as they are often typed before it."""


class Memory:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._owners = {group: group.owner(values) for group in _groups()}
        self._stored: dict[tuple[_Group, str], dict[str, Any]] = {}

    def follow(self, values: dict[str, Any]) -> None:
        """Where a choice has changed, put its earlier values in `values`, and store those of the choice before."""
        for group, before in self._owners.items():
            now = group.owner(values)
            if now is None or now == before:
                continue
            self._owners[group] = now
            if before is not None:
                present = {key: values.pop(key) for key in group.keys if key in values}
                self._stored[group, before] = present
                inherited = {key: value for key, value in present.items() if key in group.inherited}
                values |= self._stored.pop((group, now), inherited)

    def set_aside(self, values: Mapping[str, Any]) -> dict[str, list[str]]:
        """For each choice that is not the present one, the keys in which it has values of its own."""
        keys = {
            owner: [key for key, value in stored.items() if value != values.get(key, settings()[key].default)]
            for (_, owner), stored in self._stored.items()
        }
        return {owner: own for owner, own in keys.items() if own}


def _groups() -> list[_Group]:
    """The kind of data comes first, as it brings back the names that decide the other owners."""
    columns = [key for key in settings() if key.startswith("data.") and key.endswith(("_key", ".target_fields"))]
    held_out = ("eval.path", "eval.split", "eval.subset", "eval.stop_value")
    return [
        _Group((*_SOURCE, *columns, *held_out, "algorithm.loss", "algorithm.advantage"), _kind_of_data, _SOURCE),
        _Group(("algorithm.loss_args",), _loss),
        _Group(("algorithm.advantage_args",), _advantage),
        _Group(("buffer.replay.priority_fn_args",), _priority_fn),
    ]


def _preset(values: Mapping[str, Any]) -> Preset | None:
    return PRESETS.get(str(values.get("algorithm.name", settings()["algorithm.name"].default)))


def _kind_of_data(values: Mapping[str, Any]) -> str | None:
    preset = _preset(values)
    return preset.data if preset else None


def _loss(values: Mapping[str, Any]) -> str | None:
    preset = _preset(values)
    return _named("loss", values.get("algorithm.loss") or preset.loss, POLICY_LOSS_FN) if preset else None


def _advantage(values: Mapping[str, Any]) -> str | None:
    preset = _preset(values)
    if preset is None:
        return None
    name = values.get("algorithm.advantage") or preset.advantage
    return _named("advantage function", name, ADVANTAGE_FN) if name else "no advantages"


def _priority_fn(values: Mapping[str, Any]) -> str | None:
    key = "buffer.replay.priority_fn"
    return _named("priority function", values.get(key, settings()[key].default), PRIORITY_FUNC)


def _named(what: str, name: Any, registry: Registry) -> str | None:
    """All the user's own count as one, so that correcting a path keeps its arguments."""
    if str(name) in registry:
        return f"the {what} {name}"
    return f"your own {what}" if is_own_code(str(name)) else None
