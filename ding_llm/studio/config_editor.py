"""Applies the edits that the browser sends to a draft, once each and in the order in which they were made."""

import json
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ding_llm._core.yaml_text import as_yaml
from ding_llm.config.schema import covers, split_names

from .config_draft import Draft, Unreadable, from_yaml
from .config_fields import Setting, settings

GPUS, SCALES_BATCH = "+gpus", "+scales_batch"
"""The places of the two fields that are no keys of the config."""


class _Slot(NamedTuple):
    """Where a field's value is: under `name` in the draft's values, or in an entry of one of its lists."""

    setting: Setting
    holder: dict[str, Any]
    name: str


class Editor:
    def __init__(self) -> None:
        self.draft = Draft()
        self.gpus_text = ""
        self.applied = 0
        """The number of the last edit that has been applied."""
        self.lock = threading.Lock()
        """Streamlit starts a new run of the page before the last one has ended."""

    @property
    def gpus(self) -> int | None:
        return int(self.gpus_text) if self.gpus_text.isdecimal() else None

    def apply(self, edits: Iterable[Mapping[str, Any]]) -> None:
        """Each edit has a `number`, a `place`, an `action` of `set`, `add` or `remove`, and for the first a `value`."""
        for edit in edits:
            if edit["number"] <= self.applied:
                continue
            self.applied = edit["number"]
            if edit["action"] == "add":
                self._add(edit["place"])
            elif edit["action"] == "remove":
                self._remove(edit["place"])
            else:
                self._set(edit["place"], edit["value"])

    def _set(self, place: str, entered: str | bool) -> None:
        if place == GPUS:
            self.gpus_text = str(entered).strip()
        elif place == SCALES_BATCH:
            self.draft.scales_batch = bool(entered)
        elif slot := self._slot(place):
            if isinstance(entered, bool):
                self._store(slot, entered)
            elif entered.strip():
                self._store(slot, _parsed(slot.setting, entered))
            else:
                self._clear(slot)

    def _add(self, place: str) -> None:
        if slot := self._slot(place):
            entries = slot.holder.get(slot.name)
            if not isinstance(entries, list):  # A lone reward becomes the first part of a sum.
                entries = [{"name": entries or "numeric"}] if slot.setting.kind == "reward" else []
            self._store(slot, [*entries, {}])

    def _remove(self, place: str) -> None:
        """Remove an entry of a list, or a key that the config lacks."""
        list_place, _, index = place.rpartition(".")
        if place in self.draft.unknown:
            del self.draft.unknown[place]
        elif slot := self._slot(list_place):
            others = [entry for number, entry in enumerate(slot.holder.get(slot.name, [])) if str(number) != index]
            if others:
                self._store(slot, others)
            else:
                self._clear(slot)

    def _store(self, slot: _Slot, value: Any) -> None:
        if slot.holder is self.draft.values:
            self.draft.set(slot.name, value)
        else:
            slot.holder[slot.name] = value

    def _clear(self, slot: _Slot) -> None:
        if slot.holder is self.draft.values:
            self.draft.unset(slot.name)
        else:
            slot.holder.pop(slot.name, None)

    def _slot(self, place: str) -> _Slot | None:
        """None for a field of an entry that is gone, as after another file was opened."""
        key = next(key for key in settings() if covers([key], place))
        slot = _Slot(settings()[key], self.draft.values, key)
        inner = place.removeprefix(key).split(".")[1:]
        for index, name in zip(inner[::2], inner[1::2], strict=True):
            entries = slot.holder.get(slot.name)
            if not is_list_of_entries(slot.setting, entries) or int(index) >= len(entries or []):
                return None
            part = next(part for part in slot.setting.parts if part.name == name)
            slot = _Slot(part, slot.holder[slot.name][int(index)], name)
        return slot


def is_list_of_entries(setting: Setting, value: Any) -> bool:
    """Whether the form can show the value entry by entry. Whatever else a file has there is mended as YAML."""
    if value is None:
        return setting.kind == "entries"
    names = {part.name for part in setting.parts}
    is_list = bool(names) and isinstance(value, list)
    return is_list and all(isinstance(entry, dict) and entry.keys() <= names for entry in value)


def as_text(setting: Setting | None, value: Any) -> str:
    """A value as it would be typed."""
    if isinstance(value, Unreadable):
        return value.text
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, dict | list | tuple):
        return str(value)
    if setting and setting.kind == "names" and isinstance(value, list) and all(map(_is_plain_name, value)):
        return ", ".join(value)
    if setting and setting.key == "rollout.stop":  # YAML would write a line break as two.
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_yaml(value, one_line=not isinstance(value, dict)).rstrip("\n")


def _is_plain_name(name: Any) -> bool:
    return isinstance(name, str) and split_names(name) == [name]


def _parsed(setting: Setting, text: str) -> Any:
    """The value of a typed text. A number stays text: the config converts it, or says what is wrong with it."""
    stripped = text.strip()
    is_yaml_list = setting.kind in ("names", "reward") and stripped.startswith("[")
    if setting.kind in ("yaml", "entries") or is_yaml_list:
        return from_yaml(text)
    if setting.kind == "names":
        return [name for name in split_names(stripped) if name]
    if setting.kind in ("number", "option") and stripped.lower() in ("null", "none"):
        return None
    if setting.kind == "option":
        return dict(zip(setting.choices(), setting.options, strict=True)).get(stripped.lower(), stripped)
    return text if setting.is_prose else stripped
