"""What the user has chosen on the page of runs. It is kept in the URL for a reload, and in the session meanwhile.

Streamlit forgets a field that is not drawn, and it erases what is being typed into one whenever the page sets its
value, even to the same. So the choices are kept here, and a field is set only when it differs from them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import streamlit as st

_NOTHING = object()


class View:
    """Lists of texts by name, as a URL's query has them."""

    def __init__(self) -> None:
        if "runs_view" not in st.session_state:
            names = [name for name in st.query_params if name != "token"]
            st.session_state["runs_view"] = {name: st.query_params.get_all(name) for name in names}
        self._choices: dict[str, list[str]] = st.session_state["runs_view"]

    def __contains__(self, name: str) -> bool:
        return name in self._choices

    def texts(self, name: str) -> list[str]:
        return list(dict.fromkeys(filter(None, self._choices.get(name, ()))))

    def text(self, name: str) -> str:
        return next(iter(self.texts(name)), "")

    def number(self, name: str) -> int | None:
        text = self.text(name)
        return int(text) if text.isdecimal() and len(text) < 10 else None

    def set(self, name: str, value: Any) -> None:
        if isinstance(value, list):
            self._choices[name] = list(map(str, value)) or [""]  # To have chosen none is a choice too.
        elif value is None or value is False or value == "":
            self._choices.pop(name, None)
        else:
            self._choices[name] = ["1" if value is True else str(value)]

    def field(self, name: str, value: Any, then: Callable[[], None] | None = None) -> dict[str, Any]:
        """The arguments of a field that is to show `value`. What the user enters is noted, and `then` is called."""
        if st.session_state.get(name, _NOTHING) != value:
            st.session_state[name] = value

        def note() -> None:
            self.set(name, st.session_state[name])
            if then:
                then()

        return {"key": name, "on_change": note}

    def switch(self, name: str, then: Callable[[], None] | None = None) -> dict[str, Any]:
        """`field` for a toggle or a checkbox."""
        return self.field(name, name in self, then)

    def picker(self, name: str, options: Sequence[str], then: Callable[[], None] | None = None) -> dict[str, Any]:
        """`field` for a choice of one option, by default the first."""
        chosen = self.text(name) if self.text(name) in options else options[0]
        return {"options": options, **self.field(name, chosen, then)}

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._choices.pop(name, None)

    def write_url(self) -> None:
        wanted = {"token": st.query_params.get_all("token")} if "token" in st.query_params else {}
        wanted |= self._choices
        if wanted != {name: st.query_params.get_all(name) for name in st.query_params}:
            st.query_params.from_dict(wanted)
