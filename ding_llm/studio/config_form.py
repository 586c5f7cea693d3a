"""A widget for each kind of setting. The draft holds the values, so that a hidden widget loses none."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import streamlit as st

from ding_llm._core.yaml_text import as_yaml
from ding_llm.config.schema import split_names

from .config_draft import Draft, Unreadable, from_yaml
from .config_fields import Setting

_WIDGET = "set:"
# The fields of an entry that are shown at once.
_MAIN_PARTS = ("name", "path", "subset", "split", "prompt_key", "answer_key", "weight", "args")

Store = Callable[[Any], Any]
"""Puts a value in the draft, and returns whether other widgets must read it again."""


def refresh() -> None:
    """Have the widgets read the draft again. Done on every run, that would overwrite what is being typed."""
    st.session_state["stale_widgets"] = True


def show_setting(draft: Draft, setting: Setting, title: str = "", hint: str = "") -> None:
    label = f"{title} `{setting.key}`".strip() if title else setting.key
    _widget(setting, setting.key, label, draft.get(setting.key), partial(draft.set, setting.key), hint)


def _is_list(setting: Setting, value: Any) -> bool:
    return bool(setting.parts) and (setting.kind == "entries" or isinstance(value, list))


def _widget(setting: Setting, place: str, label: str, value: Any, store: Store, hint: str = "") -> None:
    if _is_list(setting, value):
        _entries(setting, place, label, value or [], store)
        return
    key = _WIDGET + place
    names = setting.registered()
    is_choice = setting.kind == "option" or bool(names)
    if key not in st.session_state or st.session_state.get("stale_widgets"):
        if is_choice or setting.kind == "flag":
            st.session_state[key] = value
        else:
            st.session_state[key] = "" if value == setting.default else _as_text(setting, value)

    def changed() -> None:
        entered = st.session_state[key]
        if entered is None or (isinstance(entered, str) and not entered.strip()):
            entered = deepcopy(setting.default)
        elif isinstance(entered, str):
            entered = _parsed(setting, entered)
        if store(entered):
            refresh()

    shared: dict[str, Any] = {"key": key, "help": setting.meaning, "on_change": changed}
    placeholder = hint or _default_in_words(setting)
    if setting.kind == "flag":
        st.checkbox(label, **shared)
    elif is_choice:
        options = [*setting.options, *names]
        if value is not None and value not in options:
            options.append(value)
        takes_own = bool(names) and setting.key != "algorithm.name"
        row = st.container(horizontal=True, vertical_alignment="bottom") if setting.kind == "reward" else st
        row.selectbox(label, options, None, placeholder=placeholder, accept_new_options=takes_own, **shared)
        if setting.kind == "reward":
            make_sum = partial(_replace, store, [{"name": value or "numeric"}, {}])
            row.button(":material/add:", key=f"add:{place}", on_click=make_sum, help="Make it a weighted sum.")
    elif setting.name == "system_prompt" or (setting.kind == "yaml" and not isinstance(setting.default, tuple)):
        st.text_area(label, placeholder=placeholder, height="content", **shared)
    else:
        st.text_input(label, placeholder=placeholder, autocomplete="off", **shared)


def _entries(setting: Setting, place: str, label: str, entries: list[dict[str, Any]], store: Store) -> None:
    st.caption(label, help=setting.meaning or None)
    main = [part for name in _MAIN_PARTS for part in setting.parts if part.name == name]
    rest = [part for part in setting.parts if part not in main]
    for index, entry in enumerate(entries):
        with st.container(border=True):
            _parts(main, f"{place}.{index}", entry)
            if rest:
                with st.expander("Reward, environment and more"):
                    _parts(rest, f"{place}.{index}", entry)
            others = entries[:index] + entries[index + 1 :]
            remove = partial(_replace, store, others or deepcopy(setting.default))
            st.button("Remove", key=f"remove:{place}.{index}", icon=":material/delete:", on_click=remove)
    st.button("Add", key=f"add:{place}", icon=":material/add:", on_click=partial(_replace, store, [*entries, {}]))


def _parts(parts: Sequence[Setting], place: str, entry: dict[str, Any]) -> None:
    def put(part: Setting, value: Any) -> None:
        # In place, as several fields may change before the page is drawn again.
        entry[part.name] = value
        if value == part.default:
            del entry[part.name]

    for part, cell in in_grid(parts, lambda setting: entry.get(setting.name), 3):
        with cell:
            _widget(part, f"{place}.{part.name}", part.name, entry.get(part.name, part.default), partial(put, part))


def in_grid(shown: Sequence[Setting], value_of: Callable[[Setting], Any], across: int) -> Iterator[tuple[Setting, Any]]:
    """Each setting with a container for it. A list of entries gets a row of its own."""
    cells: list[Any] = []
    for setting in shown:
        if _is_list(setting, value_of(setting)):
            cells = []
            yield setting, st.container()
        else:
            cells = cells or list(st.columns(across))
            yield setting, cells.pop(0)


def _replace(store: Store, entries: Any) -> None:
    store(entries)
    refresh()


def _default_in_words(setting: Setting) -> str:
    if setting.default not in (None, [], {}):
        return _as_text(setting, setting.default)
    _, found, words = setting.meaning.partition("Unset: ")
    if found:
        return words.replace("`", "").removesuffix(".")
    if setting.kind == "yaml" and setting.default == []:
        return 'none; write ["one", "another"]'
    return "none; write key: value" if setting.kind == "yaml" else "unset"


def _as_text(setting: Setting, value: Any) -> str:
    if isinstance(value, Unreadable):
        return value.text
    if value is None:
        return "null"
    if setting.kind == "names":
        return ", ".join(value)
    if setting.key == "rollout.stop":  # YAML would write a line break as two.
        return json.dumps(value, ensure_ascii=False)
    if setting.kind == "yaml" and isinstance(value, dict | list | tuple):
        return as_yaml(value, one_line=not isinstance(value, dict)).rstrip("\n")
    return str(value)


def _parsed(setting: Setting, text: str) -> Any:
    """The value of a typed text. A number stays text: the config converts it, or says what is wrong with it."""
    stripped = text.strip()
    if setting.kind == "names":
        return [name for name in split_names(stripped) if name]
    if setting.kind == "yaml":
        return from_yaml(text)
    if setting.kind == "number" and stripped.lower() in ("null", "none"):
        return None
    return text if setting.name == "system_prompt" else stripped
