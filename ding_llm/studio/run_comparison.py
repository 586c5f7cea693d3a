"""How the chosen runs differ: in their settings, and in their scores."""

from collections.abc import Mapping, Sequence

import streamlit as st

from ding_llm._core.yaml_text import as_yaml
from ding_llm.display.markup import code, details, page
from ding_llm.runs import Run


def differing_settings(runs: Sequence[Run]) -> list[dict[str, str]]:
    return [
        {"seed": str(run.config.get("seed")), "train.lr": str(run.config.get("train", {}).get("lr"))} for run in runs
    ]


def show_configs(runs: Mapping[str, Run]) -> None:
    configs = (
        details(label, code(as_yaml(run.config) if run.config else "It has no config.yaml."))
        for label, run in runs.items()
    )
    st.html(page(details("Whole configs", f'<div class="configs">{"".join(configs)}</div>')))


def show_comparison(runs: Mapping[str, Run]) -> None:
    pass
