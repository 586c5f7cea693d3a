"""The studio's two pages."""

from collections.abc import Sequence

import streamlit as st

_STYLE = """<style>
[data-testid="stMainBlockContainer"] { padding: 4.5rem 2.5rem 3rem; max-width: 1500px; }
[data-testid="stWidgetLabel"] code { color: inherit; opacity: .75; background: none; }
[data-testid="stColumn"]:has(.st-key-result) {
  position: sticky; top: 4.5rem; align-self: flex-start; max-height: calc(100vh - 6rem); overflow: hidden auto;
}
.summary { border-collapse: collapse; width: 100%; font-size: .95rem; }
.summary :is(td, th) { padding: .3em .8em .3em 0; border-bottom: 1px solid #8883; text-align: left; }
.summary td { overflow-wrap: anywhere; }
.summary th { font-weight: 400; opacity: .65; }
.ding-llm.ding-llm.ding-llm.ding-llm { max-width: none; font-family: inherit; font-size: .95rem; }
</style>"""


def show(config: str | None, folders: Sequence[str]) -> None:
    def config_manager() -> None:
        with st.spinner("Reading the registered names"):
            from . import config_page  # Imports torch, which the other page need not wait for.
        config_page.show(config)

    def runs() -> None:
        from . import runs_page

        runs_page.show(folders)

    st.set_page_config("ding_llm studio", layout="wide")
    st.html(_STYLE)
    pages = [st.Page(config_manager, title="Config manager", default=True), st.Page(runs, title="Runs")]
    st.navigation(pages, position="top").run()
