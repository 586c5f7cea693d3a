"""The config manager: a form on the left; what follows from it, and the file, on the right."""

import os
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import streamlit as st

from ding_llm._core.yaml_text import as_yaml
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.config import Config
from ding_llm.config.checks import Finding
from ding_llm.config.schema import covers
from ding_llm.errors import InputError
from ding_llm.policies.presets import PRESETS

from .config_checks import check
from .config_draft import Draft, Resolved, save
from .config_fields import Setting, settings
from .config_form import in_grid, refresh, show_setting
from .derived import get_train_batch_size, get_train_batch_size_per_gpu, parse_priority_fn_args, sampler_gpus
from .plain_text import notice
from .relevance import data_kind

# The keys at the top of the form, each with its title and with what to show while it is empty.
_FIRST_RUN = {
    "model.path": ("Model", "A Hub id or a folder"),
    "algorithm.name": ("Algorithm", ""),
    "data.path": ("Data", "A file, a folder or a Hub id"),
    "reward": ("Reward", "numeric, or type file.py:function"),
    "data.expert_path": ("Expert examples", ""),
    "algorithm.teacher_path": ("Teacher", ""),
    "rollout.prompts_per_step": ("Problems in a step", ""),
    "rollout.samples_per_prompt": ("Replies to each", ""),
    "train.rows_per_batch": ("Rows in a step", ""),
    "rollout.max_new_tokens": ("Longest reply", ""),
    "train.lr": ("Learning rate", ""),
    "train.steps": ("Steps", "By data.epochs, or one pass"),
    "out": ("Run folder", "A new one in runs/"),
}
# The keys and config sections in each section of the form. The last takes all that are left.
_SECTIONS = {
    "Model and LoRA": "model lora",
    "Data": "data",
    "Rewards and environments": (
        "env env_args tools agent agent_command workflow workflow_args workflows "
        "reward_workers reward_timeout_s reward_concurrency"
    ),
    "Algorithm": "algorithm critic",
    "Sampling": "rollout",
    "Training": "train",
    "Buffer and replay": "buffer",
    "Evaluation": "eval",
    "Resources": "distributed vllm",
    "Checkpoints, logging and the rest": "",
}
_SAMPLING = (
    "With `top_p`, `top_k` or `min_p`, the learner scores each token within the set that the sampler kept. "
    "The log-prob of each sampled token is always kept."
)


def show(config: str | None) -> None:
    state = st.session_state
    if "draft" not in state:
        state.update(draft=Draft(), file=config or "config.yaml", gpus=None)
        if config:
            _load(config, config)
    draft: Draft = state["draft"]
    resolved = draft.resolve()
    findings = check(resolved, state["gpus"])
    form, result = st.columns([5, 3], gap="large")
    with form:
        _form(draft, resolved)
    state["stale_widgets"] = False
    with result, st.container(key="result"):
        _result(resolved, findings)


def _form(draft: Draft, resolved: Resolved) -> None:
    st.subheader("A first run", anchor=False)
    _grid(draft, resolved, [settings()[key] for key in _FIRST_RUN if key not in resolved.hidden])
    st.subheader("Everything else", anchor=False)
    query = st.text_input("Find a setting", key="find", placeholder="Find a setting", label_visibility="collapsed")
    if query.strip():
        _search_results(draft, resolved, query.strip().lower())
    else:
        _sections(draft, resolved)


def _grid(draft: Draft, resolved: Resolved, shown: Sequence[Setting]) -> None:
    priority_fn = resolved.cfg.buffer.replay.priority_fn
    for setting, cell in in_grid(shown, lambda setting: draft.get(setting.key), 2):
        title, hint = _FIRST_RUN.get(setting.key, ("", ""))
        if setting.name == "priority_fn_args" and priority_fn in PRIORITY_FUNC:
            hint = as_yaml(parse_priority_fn_args(None, priority_fn), one_line=True).strip()
        with cell:
            show_setting(draft, setting, title, hint)
            if setting.key in resolved.invalid:
                notice("error", resolved.invalid[setting.key])


def _search_results(draft: Draft, resolved: Resolved, query: str) -> None:
    found = [key for key, setting in settings().items() if query in f"{key} {setting.meaning}".lower()]
    hidden = [key for key in found if key in resolved.hidden]
    above = [key for key in found if key in _FIRST_RUN and key not in hidden]
    _grid(draft, resolved, [settings()[key] for key in found if key not in hidden and key not in above])
    if above:
        notice("info", f"Above: {', '.join(above)}.")
    if hidden:
        notice("info", f"Hidden, as they do not apply to this config: {', '.join(hidden)}.")
    if not found:
        notice("info", "No key or description has that in it.")


def _sections(draft: Draft, resolved: Resolved) -> None:
    remaining = [key for key in settings() if key not in resolved.hidden and key not in _FIRST_RUN]
    for title, prefixes in _SECTIONS.items():
        keys = remaining
        if prefixes:
            keys = [key for prefix in prefixes.split() for key in remaining if covers([prefix], key)]
        remaining = [key for key in remaining if key not in keys]
        if not keys:
            continue
        section = st.expander(title, key=f"section:{title}", on_change="rerun")
        if not section.open:  # Only an open one is drawn, which keeps the page quick.
            continue
        lists_last = sorted((settings()[key] for key in keys), key=lambda setting: setting.kind == "entries")
        with section:
            if title == "Resources":
                _resources(draft)
            _grid(draft, resolved, lists_last)
            if title == "Sampling":
                st.caption(_SAMPLING)


def _resources(draft: Draft) -> None:
    state = st.session_state
    left, right = st.columns(2, vertical_alignment="bottom")
    state.setdefault("gpus_field", state["gpus"])
    state.setdefault("scales_field", draft.scales_batch)
    left.number_input(
        "GPUs at hand",
        min_value=1,
        value=None,
        key="gpus_field",
        placeholder="Not checked",
        help="To check that the learners and collectors fit. It is not part of the config.",
        on_change=lambda: state.update(gpus=state["gpus_field"]),
    )
    draft.scales_batch = right.checkbox(
        "Keep the batch size per learner",
        key="scales_field",
        help="`train.groups_per_batch` or `train.rows_per_batch`, if set, then changes with `distributed.learners`.",
    )


def _result(resolved: Resolved, findings: list[Finding]) -> None:
    state = st.session_state
    heading, opener = st.columns([2, 1], vertical_alignment="center")
    heading.subheader("The config", anchor=False)
    with opener.popover("Open", width="stretch", help="Replaces what is in the form."):
        st.text_input("A file on this machine", key="open_path", placeholder="runs/mine/config.yaml")
        st.button("Load", key="load", on_click=_load_named_file)
        st.file_uploader("Or upload one", ["yaml", "yml", "json"], key="upload", on_change=_load_upload)
    # Above all that grows, as a button that moves while it is pressed loses the click.
    with st.container():
        _export(resolved.as_yaml(), ready=not any(finding.blocks for finding in findings))
    if loaded := state.pop("loaded", None):
        notice(*loaded)
    if resolved.cfg.algorithm.name in PRESETS:
        _sizes(resolved.cfg)
    for finding in findings:
        notice("error" if finding.blocks else "warning", finding.text)
    if resolved.left_out:
        notice("info", f"Without effect, so left out of the file: {', '.join(resolved.left_out)}.")
    st.code(resolved.as_yaml(hide_secrets=True), "yaml", wrap_lines=True)


def _sizes(cfg: Config) -> None:
    rows, share, gpus = st.columns(3)
    unit = "Replies or episodes" if data_kind(cfg.algorithm.name) == "problems" else "Examples or pairs"
    rows.metric("Train batch", get_train_batch_size(cfg), help=f"{unit} in each batch.")
    share.metric("Per learner", get_train_batch_size_per_gpu(cfg), help="A learner is one GPU, or the CPU.")
    per_learner = 1 if cfg.distributed.gpus_per_learner is None else cfg.distributed.gpus_per_learner
    total = sampler_gpus(cfg) + cfg.distributed.learners * per_learner
    gpus.metric("GPUs", f"{total:g}", help="What the roles reserve on a machine with GPUs. A CPU will do too.")


def _export(text: str, ready: bool) -> None:
    state = st.session_state
    if state.pop("stale_file", False) or "file_field" not in state:
        state["file_field"] = state["file"]
    with st.container(horizontal=True):
        name = st.text_input("Save as", key="file_field", label_visibility="collapsed").strip()
        saves = st.button("Save", key="save", type="primary")
        downloads = st.button("Download", key="download")
    state["file"] = name
    # Consent is for the file that the question named.
    replaces = bool(state.get("replace")) and state.get("asked_about") == name
    if not (saves or replaces or downloads):
        return
    try:
        if not ready:
            raise InputError("Nothing was saved. Correct what is marked in red first.")
        if downloads:
            _download(text, Path(name).name or "config.yaml")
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


def _load(path: str, name: str) -> None:
    """Put a file in the form. `name` is what the user knows it as, which for an upload is not its path."""
    state = st.session_state
    try:
        if not path:
            raise InputError("Name the file to load.")
        state["draft"] = Draft(path)
    except ValueError as error:
        message = str(error).replace(path, name) if path else str(error)
        state["loaded"] = "error", f"{message}\nThe form is as it was."
    else:
        state.update(loaded=("success", f"Loaded {name}."), file=name, stale_file=True)
        refresh()


def _load_named_file() -> None:
    path = st.session_state["open_path"].strip()
    _load(path, path)


def _load_upload() -> None:
    if upload := st.session_state["upload"]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "upload.yaml")
            path.write_bytes(upload.getvalue())
            _load(str(path), Path(upload.name).name)
