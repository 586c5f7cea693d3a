"""Groups of replies and episodes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from math import isclose, isfinite
from numbers import Real
from statistics import fmean
from typing import Any, TypeAlias

from .markup import clipped, code, counted, details, dim, escape, number, page, pairs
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
        episodes = [each for group in groups for each in group]
        lines = [f"Rollouts: {counted(len(groups), 'group')}, {_summary(episodes)}"]
        for *_, last in episodes[:_REPLIES_AS_TEXT]:
            reply = clipped(repr(last.get("completion")), 80)
            lines.append(f"  {last.get('group')!s:<8} {_score(last):>8}  {last.get('finish_reason')!s:<7} {reply}")
        return "\n".join(lines + [f"  and {len(episodes) - _REPLIES_AS_TEXT} more"] * (len(episodes) >= len(lines)))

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
    if not (groups := _groups(rollouts)):
        return dim("No rollouts.")
    shown, lead = groups[:max_groups], ""
    if len(groups) > 1:
        lead = f"{counted(len(groups), 'group')}, {_summary([each for group in groups for each in group])}."
    if len(shown) < len(groups):
        lead += f" Showing {counted(len(shown), 'group')}; slice the rollouts to see others."
    return f"<div>{dim(lead)}</div>{''.join(_card(each, tokenizer, open_tokens) for each in shown)}{legend(tokenizer)}"


def _record(rollout: Any) -> _Record:
    if isinstance(rollout, Mapping):
        return rollout
    return vars(rollout) | {"prompt": rollout.prompt, "step": None}  # An Experience's `step` is its episode's.


def _groups(rollouts: Iterable[Any]) -> list[list[_Episode]]:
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
    return ", ".join(place + ["greedy"] * bool(row.get("greedy")))


def _reward(row: _Record) -> float | None:
    reward = row.get("reward")
    return float(reward) if isinstance(reward, Real) and isfinite(reward) else None


def _rewards(episodes: Sequence[_Episode]) -> list[float]:
    return [reward for rows in episodes if (reward := _reward(rows[-1])) is not None]


def _score(row: _Record) -> str:
    return "unscored" if _reward(row) is None else number(_reward(row))


def _summary(episodes: Sequence[_Episode]) -> str:
    rewards, played = _rewards(episodes), any(rows[-1].get("turns") for rows in episodes)
    parts = [counted(len(episodes), "episode") if played else counted(len(episodes), "reply", "replies")]
    if rewards:
        parts.append(f"mean reward {number(fmean(rewards))}")
    if unscored := len(episodes) - len(rewards):
        parts.append(f"{unscored} unscored")
    return ", ".join(parts)


def _card(group: list[_Episode], tokenizer: Any, open_tokens: bool) -> str:
    first, rewards = group[0][-1], _rewards(group)
    opening = list(takewhile(lambda each: each.get("role") != "assistant", first.get("messages") or []))
    prompt, mean = opening or first.get("prompt") or "", fmean(rewards) if rewards else 0.0
    asked = _conversation(prompt) if isinstance(prompt, list) else code(prompt)
    head = f'<b>{escape(_title(first))}</b> &nbsp;{dim(_summary(group))}<div class="d-body">{asked}</div>'
    rows = (_reply(each, opening, mean, tokenizer, open_tokens) for each in group)
    return f'<div class="d-card"><div class="d-head">{head}</div>{"".join(rows)}</div>'


def _reply(rows: _Episode, opening: list[Any], mean: float, tokenizer: Any, open_tokens: bool) -> str:
    last, reward = rows[-1], _reward(rows[-1])
    if messages := last.get("messages"):
        rest = messages[len(opening) :] if messages[: len(opening)] == opening else messages
        body = _conversation(rest, [turn for row in rows for turn in row.get("turns") or []])
    else:
        body = code(last["completion"]) if last.get("completion") else dim("(no text)")
    info = last.get("info") or {}
    body += pairs((key, code(info[key])) for key in ("error", "reward_error") if key in info)
    tone = "" if reward is None or isclose(reward, mean, abs_tol=1e-12) else "d-up" if reward > mean else "d-down"
    hint = {"": "reward", "d-up": "reward above the group's mean", "d-down": "reward below the group's mean"}[tone]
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
    matched = len(turns) == sum(each.get("role") == "assistant" for each in messages)
    left, rows = iter(turns if matched else ()), []
    for message in messages:
        body = code(_content(message))
        turn = next(left, {}) if message.get("role") == "assistant" else {}
        if _reward(turn) is not None:
            body += f" &nbsp;{dim(f'reward {_score(turn)}')}"
        if turn.get("finish_reason", "stop") != "stop":
            body += f' <span class="d-flag">{escape(turn["finish_reason"])}</span>'
        rows.append((message.get("role", ""), body))
    return pairs(rows)


def _content(message: _Record) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", part) if isinstance(part, Mapping) else part) for part in content)
    calls = [json.dumps(each, ensure_ascii=False, default=str) for each in message.get("tool_calls") or []]
    return "\n".join(filter(None, [str(content), *calls]))
