"""The config manager: a form on the left; what follows from it, and the file, on the right."""

import os
import re
import shlex
import tempfile
import time
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import streamlit as st

from ding_llm.config import Config
from ding_llm.config.checks import Finding
from ding_llm.errors import InputError
from ding_llm.policies.presets import PRESETS

from .config_checks import check
from .config_draft import Draft, Resolved
from .config_editor import Editor
from .config_file import save
from .config_form import describe
from .derived import get_train_batch_size, get_train_batch_size_per_gpu, sampler_gpus
from .plain_text import notice
from .relevance import data_kind

_JS, _CSS = (files("ding_llm.studio").joinpath(f"config_form.{kind}").read_text("utf-8") for kind in ("js", "css"))


def show(config: str | None) -> None:
    state = st.session_state
    if "editor" not in state:
        state.update(file="config.yaml", to_open=config, editor=Editor())
    editor: Editor = state["editor"]
    edits = state.get("form", {}).get("edits") or []
    with editor.lock:
        editor.apply(edits)
    _open_requested(editor)
    with editor.lock:
        resolved = editor.draft.resolve()
        findings = check(resolved, editor.gpus)
        description = describe(editor, resolved, findings)
        set_aside = editor.draft.memory.set_aside(editor.draft.values)
    # The page of runs looks there too.
    state["draft_out"] = resolved.cfg.out if "out" in resolved.cfg.model_fields_set else None
    left, right = st.columns([5, 3], gap="large")
    with left:
        # In a shadow root, Streamlit would take the letters typed into a field for its own shortcuts.
        form = st.components.v2.component("ding_llm_config_form", js=_JS, css=_CSS, isolate_styles=False)
        form(key="form", data=description, on_edits_change=lambda: None)
    with right, st.container(key="result"):
        _result(resolved, findings, set_aside)


def _result(resolved: Resolved, findings: Sequence[Finding], set_aside: dict[str, list[str]]) -> None:
    # The buttons are above all that grows, as a button that moves while it is pressed loses the click.
    with st.container():
        _export(resolved.as_yaml(), [finding for finding in findings if finding.blocks])
    with st.expander("Open a file"):
        with st.container(horizontal=True, vertical_alignment="bottom"):
            st.text_input("A file on this machine", key="open_path", placeholder="runs/mine/config.yaml")
            st.button("Load", key="load", on_click=_request_named_file, help="Replaces what is in the form.")
        st.file_uploader("Or upload one", ["yaml", "yml", "json"], key="upload", on_change=_request_upload)
    with st.container():
        if loaded := st.session_state.get("loaded"):
            tone, text, at_edit = loaded
            if at_edit == st.session_state["editor"].applied:
                notice(tone, text)
        for finding in findings:
            is_in_entry = re.search(r"\.\d+\.", finding.key or "") and str(finding.key) not in finding.text
            text = f"{finding.key}: {finding.text}" if is_in_entry else finding.text
            notice("error" if finding.blocks else "warning", text)
        if resolved.left_out:
            notice("info", f"Without effect, so left out of the file: {', '.join(resolved.left_out)}.")
        for owner, keys in set_aside.items():
            notice("info", f"Kept for when you return to {owner}: {', '.join(keys)}.")
    st.code(resolved.as_yaml(hide_secrets=True), "yaml", wrap_lines=True)
    if resolved.cfg.algorithm.name in PRESETS:
        _sizes(resolved.cfg)


def _sizes(cfg: Config) -> None:
    rows, share, gpus = st.columns(3)
    unit = "Replies or episodes" if data_kind(cfg.algorithm.name) == "problems" else "Examples or pairs"
    rows.metric("Train batch", get_train_batch_size(cfg), help=f"{unit} in each batch.")
    share.metric("Per learner", get_train_batch_size_per_gpu(cfg), help="A learner is one GPU, or the CPU.")
    per_learner = 1 if cfg.distributed.gpus_per_learner is None else cfg.distributed.gpus_per_learner
    total = sampler_gpus(cfg) + cfg.distributed.learners * per_learner
    gpus.metric("GPUs", f"{total:g}", help="What the roles reserve on a machine with GPUs. A CPU will do too.")


def _export(text: str, blocking: Sequence[Finding]) -> None:
    state = st.session_state
    if state.pop("stale_file", False) or "file_field" not in state:
        state["file_field"] = state["file"]
    with st.container(horizontal=True):
        name = st.text_input(
            "Save as", key="file_field", icon=":material/description:", label_visibility="collapsed"
        ).strip()
        saves = st.button("Save", key="save", type="primary")
        downloads = st.button("Download", key="download")
    state["file"] = name
    # Consent is for the file that the question named.
    replaces = bool(state.get("replace")) and state.get("asked_about") == name
    if not (saves or replaces or downloads or state.get("elsewhere")):
        return
    try:
        if not all(finding.of_machine for finding in blocking):
            raise InputError("Nothing was saved. Correct what is marked in red first.")
        if downloads:
            _download(text, Path(name).name or "config.yaml")
        elif blocking and saves:
            notice("error", "Nothing was saved, as training would refuse it on this machine, as it is now.")
            st.button("Save for later, or for another machine", key="elsewhere")
        elif save(text, name, replaces, state.get("saved", "")):
            state["saved"] = text
            notice("success", f"Saved {os.path.abspath(os.path.expanduser(name))}. To train:")
            st.code(shlex.join(["ding-llm", "train", os.path.expanduser(name)]), "sh", wrap_lines=True)
        else:
            state["asked_about"] = name
            notice("warning", f"{name} exists. Choose another name, or replace it, which drops its comments too.")
            st.button("Replace it", key="replace")
    except InputError as error:
        notice("error", str(error))


def _download(text: str, name: str) -> None:
    """Download by a script. `st.download_button` would give the last drawing's, without what was just typed."""
    link = f'href: "data:application/yaml,{quote(text)}", download: decodeURIComponent("{quote(name)}")'
    script = f'Object.assign(document.createElement("a"), {{{link}}}).click()'
    # With the time in it, the script is new and runs again at a second click.
    st.html(f"<script>{script} // {time.time_ns()}</script>", unsafe_allow_javascript=True)


# These only ask, as callbacks run before the page has applied the edits that were made to the earlier draft.


def _request_named_file() -> None:
    st.session_state["to_open"] = st.session_state["open_path"].strip()


def _request_upload() -> None:
    st.session_state["to_open"] = st.session_state["upload"]


def _open_requested(editor: Editor) -> None:
    """Put the file that was named or uploaded in the form."""
    state = st.session_state
    requested = state.get("to_open")
    if requested is None:
        return
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(requested, str):
            path = name = requested
        else:
            path, name = os.path.join(folder, "upload.yaml"), Path(requested.name).name
            Path(path).write_bytes(requested.getvalue())
        try:
            if not path:
                raise InputError("Name the file to load.")
            draft = Draft(path)
        except ValueError as error:
            message = str(error).replace(path, name) if path else str(error)
            state["loaded"] = "error", f"{message}\nThe form is as it was.", editor.applied
        else:
            with editor.lock:
                editor.draft = draft
            state.update(loaded=("success", f"Loaded {name}.", editor.applied), file=name, stale_file=True)
    state["to_open"] = None
