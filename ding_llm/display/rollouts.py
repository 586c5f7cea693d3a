"""Groups of replies and episodes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from math import isclose, isfinite
from numbers import Real
from statistics import fmean
from typing import Any, TypeAlias

from .markup import clipped, code, counted, details, dim, escape, number, page, pairs
from .pictures import image_spans, picture
from .tokens import legend, token_strip

_Record: TypeAlias = Mapping[str, Any]
_Episode: TypeAlias = list[_Record]
_GROUPS_IN_A_CELL = 4
_REPLIES_AS_TEXT = 16


class Rollouts(list[Any]):
    """A list of `Experience`s or of lines of `rollouts.jsonl`, which shows itself group by group."""

    def __init__(self, rollouts: Iterable[Any] = (), tokenizer: Any = None) -> None:
        super().__init__(rollouts)
        self.tokenizer = tokenizer

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Rollouts(found, self.tokenizer) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        groups = _groups(self)
        episodes = [episode for group in groups for episode in group]
        lines = [f"Rollouts: {_overview(groups)}"]
        for *_, last in episodes[:_REPLIES_AS_TEXT]:
            reply = clipped(repr(last.get("completion")), 80)
            lines.append(f"  {last.get('group')!s:<8} {_score(last):>8}  {last.get('finish_reason')!s:<7} {reply}")
        if len(episodes) > _REPLIES_AS_TEXT:
            lines.append(f"  and {len(episodes) - _REPLIES_AS_TEXT} more")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return rollouts_html(self, self.tokenizer, max_groups=_GROUPS_IN_A_CELL)


def rollouts_html(
    rollouts: Iterable[Any], tokenizer: Any = None, *, max_groups: int | None = None, open_tokens: bool = False
) -> str:
    """A card for each group of `Experience`s or lines of `rollouts.jsonl`, in the order given.

    `tokenizer` is anything with `decode`, such as `Run.tokenizer`. `open_tokens` unfolds the tokens of each reply.
    """
    return page(cards(rollouts, tokenizer, max_groups, open_tokens))


def cards(rollouts: Iterable[Any], tokenizer: Any, max_groups: int | None, open_tokens: bool = False) -> str:
    """The body of `rollouts_html`, for use within another view."""
    groups = _groups(rollouts)
    if not groups:
        return dim("No rollouts.")
    shown = groups[:max_groups]
    lead = f"{_overview(groups)}." if len(groups) > 1 else ""
    if len(shown) < len(groups):
        lead += f" Showing {counted(len(shown), 'group')}; slice the rollouts to see others."
    body = "".join(_card(group, tokenizer, open_tokens) for group in shown)
    return f"<div>{dim(lead)}</div>{body}{legend(tokenizer)}"


def summary(rollouts: Iterable[Any]) -> str:
    """Such as "2 groups, 8 replies, mean reward 0.5"."""
    return _overview(_groups(rollouts))


def _overview(groups: list[list[_Episode]]) -> str:
    episodes = [episode for group in groups for episode in group]
    return f"{counted(len(groups), 'group')}, {_outcome(episodes)}"


def _record(rollout: Any) -> _Record:
    """An `Experience` in the form of a line of `rollouts.jsonl`."""
    if isinstance(rollout, Mapping):
        return rollout
    return vars(rollout) | {"prompt": rollout.prompt, "step": None}  # An Experience's `step` is its episode's.


def _groups(rollouts: Iterable[Any]) -> list[list[_Episode]]:
    """The episodes of each group, in order of first appearance."""
    groups: dict[str, list[_Episode]] = {}
    for row in map(_record, rollouts):
        episodes = groups.setdefault(_title(row), [])
        if episodes and episodes[-1][-1].get("continued") and episodes[-1][-1].get("episode") == row.get("episode"):
            episodes[-1].append(row)
        else:
            episodes.append([row])
    return list(groups.values())


def _title(row: _Record) -> str:
    place = [f"{key} {row[key]}" for key in ("step", "train_iter", "set", "group") if row.get(key) not in (None, "")]
    if row.get("greedy"):
        place.append("greedy")
    return ", ".join(place)


def _reward(row: _Record) -> float | None:
    reward = row.get("reward")
    return float(reward) if isinstance(reward, Real) and isfinite(reward) else None


def _rewards(episodes: Sequence[_Episode]) -> list[float]:
    return [reward for rows in episodes if (reward := _reward(rows[-1])) is not None]


def _score(row: _Record) -> str:
    return "unscored" if _reward(row) is None else number(_reward(row))


def _outcome(episodes: Sequence[_Episode]) -> str:
    rewards = _rewards(episodes)
    played = any(rows[-1].get("turns") for rows in episodes)
    parts = [counted(len(episodes), "episode") if played else counted(len(episodes), "reply", "replies")]
    if rewards:
        parts.append(f"mean reward {number(fmean(rewards))}")
    if unscored := len(episodes) - len(rewards):
        parts.append(f"{unscored} unscored")
    return ", ".join(parts)


def _card(group: list[_Episode], tokenizer: Any, open_tokens: bool) -> str:
    first = group[0][-1]
    rewards = _rewards(group)
    mean = fmean(rewards) if rewards else 0.0
    opening = list(takewhile(lambda message: message.get("role") != "assistant", first.get("messages") or []))
    prompt = opening or first.get("prompt") or ""
    asked = _conversation(prompt) if isinstance(prompt, list) else code(prompt)
    if not prompt:  # A whole conversation as an example has only tokens.
        asked += "".join(picture(image) for image, _, _ in image_spans(first))
    head = f'<b>{escape(_title(first))}</b> &nbsp;{dim(_outcome(group))}<div class="d-body">{asked}</div>'
    rows = (_reply(episode, opening, mean, tokenizer, open_tokens) for episode in group)
    return f'<div class="d-card"><div class="d-head">{head}</div>{"".join(rows)}</div>'


def _reply(rows: _Episode, opening: list[Any], mean: float, tokenizer: Any, open_tokens: bool) -> str:
    """One reply or episode of a card. `opening` are the messages that the card's head shows already."""
    last = rows[-1]
    reward = _reward(last)
    if messages := last.get("messages"):
        rest = messages[len(opening) :] if messages[: len(opening)] == opening else messages
        branches = [row for row in rows[:-1] if row.get("messages")]
        turns = [turn for row in (rows[-1:] if branches else rows) for turn in row.get("turns") or []]
        body = "".join(
            details(f"branch {index}", _conversation(row["messages"], row.get("turns") or []), False)
            for index, row in enumerate(branches, 1)
        )
        body += _conversation(rest, turns)
    else:
        body = code(last["completion"]) if last.get("completion") else dim("(no text)")
    info = last.get("info") or {}
    body += pairs((key, code(info[key])) for key in ("error", "reward_error") if key in info)
    if reward is None or isclose(reward, mean, abs_tol=1e-12):
        tone, hint = "", "reward"
    elif reward > mean:
        tone, hint = "d-up", "reward above the group's mean"
    else:
        tone, hint = "d-down", "reward below the group's mean"
    reason = last.get("finish_reason", "")
    ending = f'<span class="d-{"dim" if reason == "stop" else "flag"}" title="finish reason">{escape(reason)}</span>'
    sampled = sum(int(sum(row.get("action_mask", ()))) for row in rows)
    inside = "<br>".join(token_strip(row, tokenizer) for row in rows)
    inside += pairs((key, code(clipped(number(value), 500))) for key, value in info.items())
    return (
        f'<div class="d-row"><span class="d-score {tone}" title="{hint}">{_score(last)}</span>'
        f'<div class="d-body">{body}</div>{ending}{details(counted(sampled, "token"), inside, open_tokens)}</div>'
    )


def _conversation(messages: Sequence[Any], turns: Sequence[_Record] = ()) -> str:
    # A workflow that rewrites its history may keep fewer replies than it had turns, and then none can be matched.
    matched = len(turns) == sum(message.get("role") == "assistant" for message in messages)
    remaining_turns = iter(turns if matched else ())
    rows = []
    for message in messages:
        body = _content(message)
        turn = next(remaining_turns, {}) if message.get("role") == "assistant" else {}
        if _reward(turn) is not None:
            body += f" &nbsp;{dim(f'reward {_score(turn)}')}"
        if turn.get("finish_reason", "stop") != "stop":
            body += f' <span class="d-flag">{escape(turn["finish_reason"])}</span>'
        rows.append((message.get("role", ""), body))
    return pairs(rows)


def _content(message: _Record) -> str:
    """A message's text, images and tool calls, as HTML."""
    content: Any = message.get("content") or ""
    html, text = "", ""
    for part in content if isinstance(content, list) else [content]:
        if _is_image(part):
            html += (code(text) if text else "") + picture(part["image"])
            text = ""
        else:
            text += str(part.get("text", part) if isinstance(part, Mapping) else part)
    calls = [json.dumps(call, ensure_ascii=False, default=str) for call in message.get("tool_calls") or []]
    return html + code("\n".join(filter(None, [text, *calls])))


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image" and "image" in part
