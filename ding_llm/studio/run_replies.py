"""What did the model say? Rollouts by step and group, sorted or searched, down to their tokens."""

from collections.abc import Callable, Mapping, Sequence
from math import ceil, inf, isfinite
from statistics import fmean
from typing import Any

import pandas as pd
import streamlit as st

from ding_llm._core.log import visible
from ding_llm.display import Rollouts, rollouts_html
from ding_llm.display.markup import clipped
from ding_llm.display.pictures import folded, image_spans
from ding_llm.display.rollouts import summary
from ding_llm.display.search import Search
from ding_llm.runs import Run
from ding_llm.runs.episodes import Episode, episodes_of

from .plain_text import notice
from .run_view import View

_GROUPS_ON_A_PAGE = 4
_MOST_MATCHES = 100


def _reward(rows: Episode, sign: int) -> float:
    """The episode's reward times `sign`, for sorting. It is infinite if there is none, so that those come last."""
    reward = rows[-1].get("reward")
    return sign * reward if isinstance(reward, int | float) and isfinite(reward) else inf


def _sampled_logprobs(rows: Episode) -> list[float]:
    pairs = (pair for row in rows for pair in zip(row.get("action_mask", ()), row.get("logprobs") or (), strict=False))
    return [logprob for is_action, logprob in pairs if is_action and logprob is not None]


# The lowest comes first, and what has no such figure last.
_ORDERS: dict[str, Callable[[Episode], float]] = {
    "As sampled": lambda rows: 0,
    "Highest reward": lambda rows: _reward(rows, -1),
    "Lowest reward": lambda rows: _reward(rows, 1),
    "Longest": lambda rows: -sum(sum(row.get("action_mask", ())) for row in rows),
    "Least likely": lambda rows: fmean(_sampled_logprobs(rows) or [inf]),
}


def show_replies(runs: Mapping[str, Run], view: View) -> None:
    def start_over() -> None:
        view.forget(["page", "reply"])

    def stay_at_step() -> None:  # The next step has other groups.
        view.forget(["page", "reply", "follow"])

    def leave_step() -> None:
        view.forget(["page", "reply", "group"])

    with st.container(horizontal=True, vertical_alignment="bottom"):
        label = st.selectbox("Run", **view.picker("run", list(runs), leave_step))
        if view.text("run") not in view.texts("runs"):
            view.set("run", label)
        run = runs[label]
        steps = {"Training": run.steps}
        if (run.folder / "eval_rollouts.jsonl").exists():
            steps["Evaluation"] = [line["train_iter"] for line in run.evals if isinstance(line.get("train_iter"), int)]
        sources = [name for name in steps if steps[name]]
        source = "Training"
        if "Evaluation" in sources:
            source = st.selectbox("From", width=150, **view.picker("source", sources, leave_step))
    if not sources:
        notice(
            "info", "It has no rollouts. Offline training makes none, and other runs log them by log.rollouts_every."
        )
        return

    with st.container(horizontal=True, vertical_alignment="bottom"):
        step = _chosen_step(steps[source], view, leave_step)
        rollouts = run.rollouts(step) if source == "Training" else run.eval_rollouts(step)
        names = list(dict.fromkeys(map(_group_name, rollouts)))
        group = view.text("group") if view.text("group") in names else None
        st.selectbox("Group", names, None, placeholder="All", width=120, **view.field("group", group, stay_at_step))
        order = st.selectbox("Order", width=160, **view.picker("order", list(_ORDERS), start_over))
        text = st.text_input("Search", autocomplete="off", **view.field("search", view.text("search"), start_over))
        search = Search(text, st.checkbox("Only replies", **view.switch("only_replies", start_over)))
        everywhere = source == "Training" and st.checkbox("All steps", **view.switch("all_steps", start_over))
    with st.container():
        if text and everywhere:
            rollouts = _found_anywhere(run, search)
            episodes = list(episodes_of(rollouts))[:_MOST_MATCHES]
        else:
            episodes = [rows for rows in episodes_of(rollouts) if group in (None, _group_name(rows[0]))]
            episodes = list(filter(search.finds, episodes))
        if not episodes:
            notice("info", "Nothing matches.")
            return
    groups = _sorted_groups(episodes, _ORDERS[order])
    _show_page(run, rollouts.only((row for rows in episodes for row in rows), search), groups, view)


def _group_name(row: Mapping[str, Any]) -> str:
    return visible(str(row.get("group")))


def _chosen_step(steps: Sequence[int], view: View, leave_step: Callable[[], None]) -> int:
    """Draw the step's field, and return the nearest step that has rollouts. It stays unless the user follows."""
    follows = "follow" in view
    wanted = steps[-1] if follows else view.number("step")
    if wanted is None:
        wanted = st.session_state.get("shown_step", steps[-1])
    # Steps without rollouts are passed over, in the direction that the user moved.
    if wanted < st.session_state.get("shown_step", wanted):
        step = max((logged for logged in steps if logged <= wanted), default=steps[0])
    else:
        step = min((logged for logged in steps if logged >= wanted), default=steps[-1])
    st.session_state["shown_step"] = step
    view.set("step", None if follows else step)

    def go_to_step() -> None:
        view.forget(["follow"])
        leave_step()

    # While it follows, the step is only a placeholder, as a new value would erase what is being typed.
    field = view.field("step", None if follows else step, go_to_step)
    st.number_input("Step", 0, value=None, step=1, placeholder=str(step), width=150, **field)
    st.checkbox("Follow the latest", **view.switch("follow", leave_step))
    return step


def _found_anywhere(run: Run, search: Search) -> Rollouts:
    """The matches in all steps. That reads the whole file, so it is not repeated each time that a live run grows."""
    state = st.session_state
    query = run.edition, search
    if state.get("query") != query:
        with st.spinner("Searching all steps"):
            latest = run.steps[-1:]
            matches = run.search(search.text, limit=_MOST_MATCHES + 1, replies_only=search.replies_only)
        state.update(query=query, matches=matches, searched=latest)
    found: Rollouts = state["matches"]
    if len(list(episodes_of(found))) > _MOST_MATCHES:
        notice("info", f"More than {_MOST_MATCHES} match. These are the latest.")
    is_current = state["searched"] == run.steps[-1:]
    st.button("Search the new steps too", key="again", disabled=is_current, on_click=lambda: state.update(query=None))
    return found


def _sorted_groups(episodes: Sequence[Episode], key: Callable[[Episode], float]) -> list[list[Episode]]:
    """The episodes by group: sorted within each, and the groups by their first."""
    groups: dict[str, list[Episode]] = {}
    for rows in sorted(episodes, key=key):
        groups.setdefault(repr([rows[0].get(name) for name in ("step", "set", "group", "greedy")]), []).append(rows)
    return list(groups.values())


def _show_page(run: Run, rollouts: Rollouts, groups: Sequence[list[Episode]], view: View) -> None:
    """One page of `groups`, which hold the `rollouts` in the order to show them."""
    pages = ceil(len(groups) / _GROUPS_ON_A_PAGE)
    page = min(view.number("page") or 1, pages)
    with st.container(horizontal=True, vertical_alignment="center"):
        unfolded = st.toggle("Show tokens", **view.switch("tokens"))
        as_table = st.toggle("Table of one reply", **view.switch("table"))
        st.space("stretch")
        if pages > 1:
            st.caption(f"All pages: {summary(rollouts)}", width="content")
            field = view.field("page", page, lambda: view.forget(["follow", "reply"]))
            st.pagination(pages, width=min(pages + 2, 9) * 48 + 40, **field)
    start = (page - 1) * _GROUPS_ON_A_PAGE
    episodes = [rows for group in groups[start : start + _GROUPS_ON_A_PAGE] for rows in group]
    with st.container():
        if as_table:
            _show_table(run, episodes, view)
    shown = rollouts.only(row for rows in episodes for row in rows)
    st.html(rollouts_html(shown, run.tokenizer, open_tokens=unfolded))


def _show_table(run: Run, episodes: Sequence[Episode], view: View) -> None:
    titles = {
        str(place): visible(f"{place}. group {rows[0].get('group')}: {clipped(str(rows[-1].get('completion')), 100)}")
        for place, rows in enumerate(episodes, 1)
    }
    with st.container(horizontal=True, vertical_alignment="bottom"):
        picker = view.picker("reply", list(titles), lambda: view.forget(["follow"]))
        place: Any = st.selectbox("Reply", format_func=lambda option: titles[option], **picker)
        chosen = episodes[int(place) - 1]
        with_prompt = st.checkbox("With its prompt", **view.switch("with_prompt"))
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
