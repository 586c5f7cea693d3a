"""How the chosen runs differ: in their settings, and in their held-out scores."""

from collections.abc import Mapping
from contextlib import suppress

import streamlit as st
from streamlit.components.v2 import component

from ding_llm._core.yaml_text import as_yaml
from ding_llm.display.markup import code, details, dim, page
from ding_llm.errors import InputError, first_line
from ding_llm.runs import Run, compare
from ding_llm.runs.settings import as_text, differing, effective, problem_source, values_of

from .plain_text import notice

# What JSON or YAML of an unexpected shape leads to. One such file must not take the page down.
_MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError)
# `st.html` would strip the SVG of the plots. Equal HTML is left alone, so that what the user has unfolded stays open.
_SHOW_HTML = """
export default ({ data, parentElement }) => {
  const box = parentElement.querySelector(".verdicts") ?? parentElement.appendChild(document.createElement("div"));
  box.className = "verdicts";
  if (box.shown !== data) box.innerHTML = box.shown = data;
};
"""


def differing_settings(runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    """For each run with a config, its values of the keys in which the runs differ and that may change a result."""
    all_values, compared = {}, []
    for label, run in runs.items():
        with suppress(OSError, *_MISSHAPEN):
            if run.config:
                values = values_of(run)
                compared.append(problem_source(values) | effective(values) | {"seed": values["seed"]})
                all_values[label] = values
    keys = differing(compared)
    return {label: {key: as_text(values.get(key)) for key in keys} for label, values in all_values.items()}


def show_configs(runs: Mapping[str, Run]) -> None:
    configs = [
        details(label, code(as_yaml(config)) if (config := run.config) else dim("It has no config.yaml."))
        for label, run in runs.items()
    ]
    st.html(page(details("Whole configs", f'<div class="configs">{"".join(configs)}</div>')))


def show_comparison(runs: Mapping[str, Run]) -> None:
    """What `ding-llm compare` says of the runs. It is worked out again only when one has been evaluated, or ends."""
    if sum(bool(run.evals) for run in runs.values()) < 2:
        return
    st.subheader("Which is better", anchor=False)
    inputs = [(run.folder, run.evals, run.status, run.edition) for run in runs.values()]
    state = st.session_state
    try:
        if state.get("compared") != inputs:
            state.update(comparison=compare(*runs.values())._repr_html_(), compared=inputs)
    except InputError as error:
        notice("info", str(error))
    except (OSError, *_MISSHAPEN) as error:
        notice("warning", f"These runs cannot be compared, as a config or log is damaged: {first_line(error)}")
    else:
        component("page", js=_SHOW_HTML, isolate_styles=False)(data=state["comparison"], key="verdicts")
