"""The page of runs. It is drawn again whenever one of them has written something.

Each part has a container of its own, so that what comes and goes in one moves no field of another.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import streamlit as st

from ding_llm._core.log import visible
from ding_llm.display.bands import COLOURS
from ding_llm.errors import InputError, first_line
from ding_llm.runs import Run, find_runs
from ding_llm.runs.status import read_status

from .plain_text import notice
from .run_comparison import differing_settings, show_comparison, show_configs
from .run_curves import show_curves
from .run_replies import show_replies
from .run_summary import summary_table
from .run_view import View

_POLL_S = 2
_FIRST_SHOWN = 3
_COLOURS = (*COLOURS, "#b91c1c", "#84cc16", "#92400e", "#a5b4fc")
# Names of runs often differ only at their ends, so they are wrapped and not cut.
_STYLE = """<style>
.st-key-runs [data-tag] { height: auto; min-height: 1.75rem; }
.st-key-runs [data-tag] span { white-space: normal; overflow-wrap: anywhere; }
.summary :is(td, th).whole { white-space: nowrap; }
.summary .setting { display: inline-block; padding: 0 .4em; border-radius: 4px; background: #8882; font-size: .85em; }
.summary td:first-child { min-width: 11em; }
.summary summary { cursor: pointer; font-size: .85em; opacity: .75; }
.configs { margin-left: 1.2em; }
.summary .running { color: #16a34a; }
.summary :is(.killed, .failed) { color: #dc2626; }
</style>"""


def show(folders: Sequence[str]) -> None:
    view = View()
    st.html(_STYLE)
    chooser, finder, switch = st.columns([7, 2, 1], vertical_alignment="bottom")
    folder = finder.text_input(
        "Also look in", placeholder="Another folder", **view.field("folder", view.text("folder"))
    ).strip()
    live = switch.toggle("Live", True, key="live", persist_state="session")
    roots = [root for root in (*folders, folder, st.session_state.get("draft_out")) if root]
    found = _find(roots)
    if "runs" not in view and found:
        view.set("runs", _first_shown(found))
    chosen = [label for label in view.texts("runs") if label in found]
    chooser.multiselect("Runs", sorted(found), wrap=True, **view.field("runs", chosen))
    shown = {label: found[label] for label in chosen}
    seen = _progress(found.values(), shown.values())

    notes = st.container()
    with notes:
        if folder and not _find([folder]):
            notice("warning", f"There is no run in {folder}.")
        if not found:
            places = " or ".join(os.path.abspath(os.path.expanduser(root)) for root in roots)
            notice("info", f"There is no run in {places} yet. One shows up here after its first step.")
        runs = _read(shown)
    with st.container():
        if runs:
            _show_runs(runs, view)
    with notes:  # Last, as reading finds the damage.
        for note, labels in _notes(runs).items():
            notice("warning", f"{', '.join(labels)}: {note}")
    view.write_url()

    @st.fragment(run_every=_POLL_S if live else None)
    def watch() -> None:
        # Its first call is part of drawing the page, which a fast run would otherwise restart for ever.
        if not st.session_state.pop("drawing", False) and _progress(_find(roots).values(), shown.values()) != seen:
            st.rerun()

    st.session_state["drawing"] = True
    watch()


def _show_runs(runs: Mapping[str, Run], view: View) -> None:
    differing = differing_settings(runs)
    colours = _colours(view, differing)
    with st.container(gap="xsmall"):
        st.html(summary_table(runs, colours, differing))
        show_configs(runs)
    with st.container():
        show_curves(runs, colours, view)
    with st.container():
        show_comparison(runs)
    with st.container():
        st.subheader("What the model said", anchor=False)
        show_replies(runs, view)


def _first_shown(found: Mapping[str, Path]) -> list[str]:
    """The runs that wrote last. If the last of all is named by its settings, as in a sweep, all of that sweep."""
    latest = next(iter(found.values()))
    if "=" in latest.name:
        return sorted(label for label, folder in found.items() if folder.parent == latest.parent)
    return sorted(list(found)[:_FIRST_SHOWN])


def _colours(view: View, differing: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """A colour for each chosen run, which it keeps for as long as it is chosen.

    Where settings are compared, the seeds of each share one, as they do in the comparison.
    """
    labels = view.texts("runs")
    seeds = {label: values.get("seed") for label, values in differing.items()}
    settings = {label: {key: values[key] for key in values if key != "seed"} for label, values in differing.items()}
    entries = (entry.partition(":") for entry in view.texts("colours"))
    slots = {label: int(slot) for slot, _, label in entries if label in labels and slot.isdecimal() and len(slot) < 5}
    for label in labels:
        alike = [other for other in slots if settings.get(label) and settings.get(other) == settings[label]]
        if alike and all(seeds[other] != seeds[label] for other in alike):
            slots.setdefault(label, slots[alike[0]])
        slots.setdefault(label, next(slot for slot in count() if slot not in slots.values()))
    view.set("colours", [f"{slot}:{label}" for label, slot in slots.items()])
    return {label: _COLOURS[slots[label] % len(_COLOURS)] for label in labels}


def _read(folders: Mapping[str, Path]) -> dict[str, Run]:
    runs = {}
    for label, folder in folders.items():
        try:
            run = _reader(folder)
            with st.spinner("Reading the logs"):
                _ = run.metrics, run.evals, run.steps
            runs[label] = run
        except (InputError, OSError) as error:
            notice("warning", f"{label} cannot be read: {first_line(error)}")
    return runs


def _notes(runs: Mapping[str, Run]) -> dict[str, list[str]]:
    """Each note, with the runs that have it."""
    notes: dict[str, list[str]] = {}
    for label, run in runs.items():
        for note in run.notes:
            notes.setdefault(note, []).append(label)
    return notes


@st.cache_resource(max_entries=128, show_spinner=False)
def _reader(folder: Path) -> Run:
    """The folder's `Run`. It is cached, as it then reads only what is new."""
    return Run(folder)


def _find(roots: Sequence[str]) -> dict[str, Path]:
    """The folders of runs, the last written first, by a name that stays the same when others appear.

    That is its path from the first root, or else from just above the root that it was found in.
    """
    found: dict[str, Path] = {}
    for root in roots:
        with suppress(OSError, ValueError, RuntimeError):  # No such user, or no name of a file at all.
            start = Path(os.path.abspath(Path(root).expanduser()))
            for folder in {run.folder for run in find_runs(root)} - set(found.values()):
                base = start if root == roots[0] and folder != start else start.parent
                label = visible(str(folder.relative_to(base)))
                found[visible(str(folder)) if label in found else label] = folder
    written = {label: max((time for _, time, _ in _logs(folder)), default=0) for label, folder in found.items()}
    return {label: found[label] for label in sorted(found, key=lambda label: (-written[label], label))}


def _logs(folder: Path) -> list[tuple[str, int, int]]:
    """The name, time and size of each log in the folder."""
    with suppress(OSError):
        return [(file.name, file.stat().st_mtime_ns, file.stat().st_size) for file in sorted(folder.glob("*.jsonl"))]
    return []


def _progress(found: Iterable[Path], shown: Iterable[Path]) -> Any:
    """A value that changes when a run appears, or when one that is shown writes something or ends."""
    return set(found), [(_logs(folder), read_status(folder)) for folder in shown]
