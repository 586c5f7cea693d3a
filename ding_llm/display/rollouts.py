"""Groups of replies and episodes."""

from collections.abc import Iterable, Mapping, Sequence
from math import isclose
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

from .conversations import Record
from .markup import clipped, code, counted, details, dim, escape, number, page, pairs
from .pictures import image_spans, picture
from .search import Search
from .tokens import legend, token_strip
from .transcript import opening_of, prompt_html, reward_of, transcript

_Episode: TypeAlias = list[Record]
_GROUPS_IN_A_CELL = 4
_REPLIES_AS_TEXT = 16
_WHY_UNTRAINED = "unscored, dropped, without an advantage, or not yet taken from the buffer"


class Outcome(NamedTuple):
    """How a whole group did."""

    episodes: int
    mean: float
    text: str


class Rollouts(list[Any]):
    """A list of `Experience`s or of lines of `rollouts.jsonl`, which shows itself group by group.

    If it holds only some replies of a group, they are shown against the whole group's entry in `outcomes`.
    """

    def __init__(
        self,
        rollouts: Iterable[Any] = (),
        tokenizer: Any = None,
        *,
        outcomes: Mapping[str, Outcome] | None = None,
        search: Search | None = None,
    ) -> None:
        super().__init__(rollouts)
        self.tokenizer = tokenizer
        self.search = search or Search()
        """What is marked in the text."""
        self._outcomes = outcomes or {}

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """How each group did, by its title."""
        own = {_title(group[0][0]): _group_outcome(group) for group in _groups(self)}
        return own | dict(self._outcomes)

    def only(self, rollouts: Iterable[Any], search: Search | None = None) -> "Rollouts":
        """Some of these rollouts, which are still shown against their whole groups."""
        return Rollouts(rollouts, self.tokenizer, outcomes=self.outcomes, search=search or self.search)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return self.only(found) if isinstance(index, slice) else found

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
    if not isinstance(rollouts, Rollouts):
        rollouts = Rollouts(rollouts)
    groups = _groups(rollouts)
    if not groups:
        return dim("No rollouts.")
    shown = groups[:max_groups]
    lead = f"{_overview(groups)}." if len(groups) > 1 else ""
    if len(shown) < len(groups):
        lead += f" Showing {counted(len(shown), 'group')}; slice the rollouts to see others."
    outcomes = rollouts.outcomes
    body = "".join(
        _card(group, outcomes[_title(group[0][0])], rollouts.search, tokenizer, open_tokens) for group in shown
    )
    rows = [row for group in shown for episode in group for row in episode]
    return f"<div>{dim(lead)}</div>{body}{legend(rows, tokenizer)}"


def summary(rollouts: Iterable[Any]) -> str:
    """Such as "2 groups, 8 replies, mean reward 0.5"."""
    return _overview(_groups(rollouts))


def _overview(groups: list[list[_Episode]]) -> str:
    """Greedy replies are no samples, so they have a mean of their own."""
    greedy = [group for group in groups if group[0][0].get("greedy")]
    sampled = [group for group in groups if not group[0][0].get("greedy")]
    parts = []
    for label, chosen in [("sampled: ", sampled), ("greedy: ", greedy)] if greedy else [("", sampled)]:
        if chosen or not groups:
            episodes = [episode for group in chosen for episode in group]
            parts.append(f"{label}{counted(len(chosen), 'group')}, {_outcome(episodes)}")
    return "; ".join(parts)


def _record(rollout: Any) -> Record:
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


def _title(row: Record) -> str:
    place = [f"{key} {row[key]}" for key in ("step", "train_iter", "set", "group") if row.get(key) not in (None, "")]
    if row.get("greedy"):
        place.append("greedy")
    return ", ".join(place)


def _rewards(episodes: Sequence[_Episode]) -> list[float]:
    return [reward for rows in episodes if (reward := reward_of(rows[-1])) is not None]


def _score(row: Record) -> str:
    return "unscored" if reward_of(row) is None else number(reward_of(row))


def _outcome(episodes: Sequence[_Episode]) -> str:
    rewards = _rewards(episodes)
    played = any(rows[-1].get("turns") for rows in episodes)
    parts = [counted(len(episodes), "episode") if played else counted(len(episodes), "reply", "replies")]
    if rewards:
        parts.append(f"mean reward {number(fmean(rewards))}")
    if unscored := len(episodes) - len(rewards):
        parts.append(f"{unscored} unscored")
    return ", ".join(parts)


def _group_outcome(group: Sequence[_Episode]) -> Outcome:
    return Outcome(len(group), fmean(_rewards(group) or [0.0]), _outcome(group))


def _card(group: list[_Episode], outcome: Outcome, search: Search, tokenizer: Any, open_tokens: bool) -> str:
    first = group[0][-1]
    opening = opening_of(group[0])
    prompt = opening or first.get("prompt") or ""
    asked = prompt_html(prompt, search) if isinstance(prompt, list) else search.marked(prompt, is_reply=False)
    if not prompt:  # A whole conversation as an example has only tokens.
        asked += "".join(picture(image) for image, _, _ in image_spans(first))
    facts = outcome.text + (f"; {len(group)} shown" if len(group) < outcome.episodes else "")
    head = f'<b>{escape(_title(first))}</b> &nbsp;{dim(facts)}<div class="d-body d-capped">{asked}</div>'
    rows = (_reply(episode, opening, outcome.mean, search, tokenizer, open_tokens) for episode in group)
    return f'<div class="d-card"><div class="d-head">{head}</div>{"".join(rows)}</div>'


def _reply(
    rows: _Episode, opening: Sequence[Record], mean: float, search: Search, tokenizer: Any, open_tokens: bool
) -> str:
    """One reply or episode of a card. `opening` are the messages that the card's head shows already."""
    last = rows[-1]
    reward = reward_of(last)
    body = transcript(rows, opening, search)
    # A long reply scrolls in its box, unless that could hide a match. An episode shows all its turns.
    box = "d-body" if body or search.text else "d-body d-capped"
    if not body:
        body = search.marked(last["completion"], is_reply=True) if last.get("completion") else dim("(no text)")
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
    if all(row.get("trained") is False for row in rows):
        ending = f'<span class="d-dim" title="{_WHY_UNTRAINED}">not trained on</span>{ending}'
    sampled = sum(int(sum(row.get("action_mask", ()))) for row in rows)
    inside = "<br>".join(token_strip(row, tokenizer) for row in rows)
    inside += pairs((key, code(clipped(number(value), 500))) for key, value in info.items())
    return (
        f'<div class="d-row"><span class="d-score {tone}" title="{hint}">{_score(last)}</span>'
        f'<div class="{box}">{body}</div>{ending}{details(counted(sampled, "token"), inside, open_tokens)}</div>'
    )
