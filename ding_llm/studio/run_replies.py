"""What did the model say? Rollouts by step and group, sorted or searched, down to their tokens."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, inf, isfinite
from statistics import fmean

import pandas as pd
import streamlit as st

from ding_llm._core.log import visible
from ding_llm.display import rollouts_html
from ding_llm.display.markup import clipped, number
from ding_llm.display.pictures import folded, image_spans
from ding_llm.runs import Run
from ding_llm.runs.episodes import Episode, episodes_of, mentions

from .plain_text import notice

_GROUPS_ON_A_PAGE = 4
_MOST_MATCHES = 100


def _reward(rows: Episode, sign: int) -> float:
    """The episode's reward times `sign`, for sorting. It is infinite if there is none, so that those come last."""
    reward = rows[-1].get("reward")
    return sign * reward if isinstance(reward, int | float) and isfinite(reward) else inf


def _sampled_logprobs(rows: Episode) -> list[float]:
    pairs = (pair for row in rows for pair in zip(row.get("action_mask", ()), row.get("logprobs") or (), strict=False))
    return [logprob for trained, logprob in pairs if trained and logprob is not None]


# The lowest comes first, and what has no such figure last.
_ORDERS: dict[str, Callable[[Episode], float]] = {
    "As sampled": lambda rows: 0,
    "Highest reward": lambda rows: _reward(rows, -1),
    "Lowest reward": lambda rows: _reward(rows, 1),
    "Longest": lambda rows: -sum(sum(row.get("action_mask", ())) for row in rows),
    "Least likely": lambda rows: fmean(_sampled_logprobs(rows) or [inf]),
}


def show_replies(runs: Mapping[str, Run]) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        run = runs[st.selectbox("Run", list(runs), key="run", width=240)]
        steps = {"Training": run.steps}
        if (run.folder / "eval_rollouts.jsonl").exists():
            steps["Evaluation"] = [line["train_iter"] for line in run.evals if isinstance(line.get("train_iter"), int)]
        sources = [name for name in steps if steps[name]]
        if not sources:
            notice(
                "info",
                "It has no rollouts. Offline training makes none, and other runs log them by log.rollouts_every.",
            )
            return
        source = st.selectbox("From", sources, key="source", width=130) if sources != ["Training"] else "Training"
        step = _chosen_step(steps[source])
        episodes = list(episodes_of(run.rollouts(step) if source == "Training" else run.eval_rollouts(step)))
        names = list(dict.fromkeys(visible(str(rows[0].get("group"))) for rows in episodes))
        group = st.selectbox("Group", names, None, key="group", placeholder="All", width=130)
        order = st.selectbox("Order", list(_ORDERS), key="order", width=170)
        text = st.text_input("Search", key="search", placeholder="In prompts and replies", autocomplete="off")
        everywhere = source == "Training" and st.checkbox("In all steps", key="everywhere")
    view = run.folder, source, group, order, text, everywhere
    if st.session_state.get("view") != view:
        st.session_state.update(view=view, page=1)
    if text and everywhere:
        episodes = _found_anywhere(run, text)
    else:
        episodes = [rows for rows in episodes if group in (None, visible(str(rows[0].get("group"))))]
        episodes = [rows for rows in episodes if mentions(rows, text)]
    if episodes:
        _show_page(run, _sorted_groups(episodes, _ORDERS[order]))
    else:
        notice("info", "Nothing matches.")


def _chosen_step(steps: Sequence[int]) -> int:
    """Draw the step's field, and return the nearest step that has rollouts."""
    state = st.session_state
    state.setdefault("follows", True)
    wanted = steps[-1] if state["follows"] else state.get("step", steps[-1])
    # Steps without rollouts are passed over, in the direction that the user moved.
    if wanted < state.get("shown_step", wanted):
        step = max((logged for logged in steps if logged <= wanted), default=steps[0])
    else:
        step = min((logged for logged in steps if logged >= wanted), default=steps[-1])
    if state.get("step") != step:
        state["step"] = step
    state["shown_step"] = step
    st.number_input("Step", 0, step=1, key="step", width=140, on_change=lambda: state.update(follows=False))
    st.checkbox("Latest", key="follows")
    return step


def _found_anywhere(run: Run, text: str) -> list[Episode]:
    """The matches in all steps. That reads the whole file, so it is not repeated each time that a live run grows."""
    state = st.session_state
    query = run.folder, text
    if state.get("query") != query:
        with st.spinner("Searching all steps"):
            latest = run.steps[-1]
            rows = run.search(text, limit=_MOST_MATCHES + 1)
        state.update(query=query, matches=list(episodes_of(rows)), searched=latest)
    found: list[Episode] = state["matches"]
    if len(found) > _MOST_MATCHES:
        notice("info", f"More than {_MOST_MATCHES} match. These are the latest.")
    if state["searched"] != run.steps[-1]:
        st.button("Search the new steps too", key="again", on_click=lambda: state.update(query=None))
    return found[:_MOST_MATCHES]


def _sorted_groups(episodes: Sequence[Episode], key: Callable[[Episode], float]) -> list[list[Episode]]:
    """The episodes by group: sorted within each, and the groups by their first."""
    groups: dict[str, list[Episode]] = {}
    for rows in sorted(episodes, key=key):
        groups.setdefault(repr([rows[0].get(name) for name in ("step", "set", "group", "greedy")]), []).append(rows)
    return list(groups.values())


def _show_page(run: Run, groups: Sequence[list[Episode]]) -> None:
    pages = ceil(len(groups) / _GROUPS_ON_A_PAGE)
    with st.container(horizontal=True, vertical_alignment="center"):
        unfolded = st.toggle("Show tokens", key="tokens")
        as_table = st.toggle("Table of one reply", key="table")
        st.space("stretch")
        page = 1
        if pages > 1:
            st.session_state["page"] = min(st.session_state.get("page", 1), pages)
            rewards = [reward for group in groups for rows in group if (reward := _reward(rows, 1)) != inf]
            mean = f", mean reward {number(fmean(rewards))}" if rewards else ""
            st.caption(f"All pages: {len(groups)} groups{mean}", width="content")
            page = st.pagination(pages, key="page", width=min(pages + 2, 9) * 48 + 40)
    start = (page - 1) * _GROUPS_ON_A_PAGE
    episodes = [rows for group in groups[start : start + _GROUPS_ON_A_PAGE] for rows in group]
    if as_table:
        _show_table(run, episodes)
    st.html(rollouts_html([row for rows in episodes for row in rows], run.tokenizer, open_tokens=unfolded))


def _show_table(run: Run, episodes: Sequence[Episode]) -> None:
    titles = {
        visible(f"{place}. group {rows[0].get('group')}: {clipped(str(rows[-1].get('completion')), 100)}"): rows
        for place, rows in enumerate(episodes, 1)
    }
    with st.container(horizontal=True, vertical_alignment="bottom"):
        chosen = titles[st.selectbox("Reply", list(titles), key="reply")]
        with_prompt = st.checkbox("With its prompt", key="with_prompt")
    for row in chosen:
        ids = row.get("tokens") or []
        columns = {
            "id": ids,
            "mask": row.get("action_mask") or [],
            "log-prob": row.get("logprobs") or [None] * len(ids),
        }
        if any(len(values) != len(ids) for values in columns.values()):
            notice("warning", "Its tokens, action_mask and logprobs differ in length.")
            continue
        table = pd.DataFrame({"token": list(map(repr, run.token_texts(ids))), **columns})
        table["log-prob"] = table["log-prob"].astype(float).where(table["mask"] != 0)  # A given token has none.
        for _, start, stop in image_spans(row):
            table.loc[start, "token"] = folded(start, stop)
            table = table.drop(index=range(start + 1, stop))
        st.dataframe(table if with_prompt else table[table["mask"].cumsum() > 0], placeholder="")
