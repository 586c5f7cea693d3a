"""The page of runs. It is drawn again whenever one of them has written something."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import streamlit as st

from ding_llm._core.log import visible
from ding_llm.errors import InputError, first_line
from ding_llm.runs import Run, find_runs

from .plain_text import notice
from .run_curves import show_curves
from .run_replies import show_replies

_POLL_S = 2
_FIRST_SHOWN = 3


def show(folders: Sequence[str]) -> None:
    state = st.session_state
    chooser, finder, switch = st.columns([6, 3, 1], vertical_alignment="bottom")
    state.setdefault("folder_field", state.get("folder", ""))
    state["folder"] = finder.text_input("Also look in", key="folder_field", placeholder="Another folder").strip()
    draft = state.get("draft")
    roots = [root for root in (*folders, state["folder"], draft and draft.get("out")) if root]
    found = _find(roots)
    # Until the user chooses, the latest runs are shown. They are sorted by name, so that they keep their colours.
    labels = {folder: label for label, folder in found.items()}
    chosen = state.get("chosen_runs", sorted(list(labels)[:_FIRST_SHOWN]))
    state["runs"] = [labels[folder] for folder in chosen if folder in labels]

    def choose() -> None:  # By folder, as a run that appears elsewhere lengthens the labels.
        state["chosen_runs"] = [found[label] for label in state["runs"] if label in found]

    chooser.multiselect("Runs", sorted(found), key="runs", on_change=choose)
    shown = [found[label] for label in state["runs"]]
    seen = _progress(found.values(), shown)
    live = switch.toggle("Live", True, key="live")

    if state["folder"] and not _find([state["folder"]]):
        notice("warning", f"There is no run in {state['folder']}.")
    if not found:
        places = " or ".join(os.path.abspath(os.path.expanduser(root)) for root in roots)
        notice("info", f"There is no run in {places} yet. One shows up here after its first step.")
    elif shown:
        _show_runs(dict(zip(state["runs"], shown, strict=True)))

    @st.fragment(run_every=_POLL_S if live else None)
    def watch() -> None:
        # Its first call is part of drawing the page, which a fast run would otherwise restart for ever.
        if not state.pop("drawing", False) and _progress(_find(roots).values(), shown) != seen:
            st.rerun()

    state["drawing"] = True
    watch()


def _show_runs(folders: dict[str, Path]) -> None:
    runs = {}
    notes = st.container()  # Its place is fixed, so that what comes and goes in it redraws nothing else.
    for label, folder in folders.items():
        try:
            run = _reader(folder)
            with notes, st.spinner("Reading the logs"):
                _ = run.metrics, run.evals, run.steps
            runs[label] = run
        except (InputError, OSError) as error:
            with notes:
                notice("warning", f"{label} cannot be read: {first_line(error)}")
    if not runs:
        return
    show_curves(runs)
    st.subheader("What the model said", anchor=False)
    show_replies(runs)
    with notes:  # Last, as reading finds the damage.
        for label, run in runs.items():
            for note in run.notes:
                notice("warning", f"{label}: {note}")


@st.cache_resource(max_entries=32, show_spinner=False)
def _reader(folder: Path) -> Run:
    """The folder's `Run`. It is cached, as it then reads only what is new."""
    return Run(folder)


def _find(roots: Iterable[str]) -> dict[str, Path]:
    """The folders of runs by a short name, the last written first."""
    written = {}
    for root in roots:
        with suppress(OSError, ValueError, RuntimeError):  # No such user, or no name of a file at all.
            for run in find_runs(root):
                written[run.folder] = max((time for _, time, _ in _logs(run.folder)), default=0)
    if not written:
        return {}
    shared = os.path.commonpath([folder.parent for folder in written])
    latest_first = sorted(written, key=lambda folder: -written[folder])
    return {visible(os.path.relpath(folder, shared)): folder for folder in latest_first}


def _logs(folder: Path) -> list[tuple[str, int, int]]:
    """The name, time and size of each log in the folder."""
    with suppress(OSError):
        return [(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in sorted(folder.glob("*.jsonl"))]
    return []


def _progress(found: Iterable[Path], shown: Sequence[Path]) -> Any:
    """A value that changes when a run appears, or when one that is shown writes something."""
    return set(found), list(map(_logs, shown))
