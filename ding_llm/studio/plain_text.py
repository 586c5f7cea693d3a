"""Shows text as text. Streamlit reads Markdown in its labels and alerts, so those get only the studio's own words."""

from typing import Literal

import streamlit as st

from ding_llm.display.markup import escape
from ding_llm.scrub import scrub

Tone = Literal["error", "warning", "success", "info"]
_COLOURS: dict[Tone, str] = {"error": "#dc2626", "warning": "#d97706", "success": "#16a34a", "info": "#2563eb"}


def notice(tone: Tone, text: str) -> None:
    colour = _COLOURS[tone]
    style = (
        f"border-left:3px solid {colour};background:{colour}18;border-radius:4px;padding:.4em .7em;"
        "font-size:.9rem;white-space:pre-wrap;overflow-wrap:anywhere"
    )
    st.html(f'<div role="status" class="{tone}" style="{style}">{escape(scrub(text))}</div>')
