"""Picks the rows and replies that the report shows."""

from itertools import groupby
from operator import itemgetter

from ding_llm.data import Experience
from ding_llm.data.episodes import last_rows

from .record import Trial
from .report import Example

_SHOWN_AT_EACH_END = 2


def examples(trial: Trial) -> tuple[list[Example], list[Example]]:
    """One whole row, or the last of each reply of a pair; and replies of the group whose rewards differ most."""
    groups = [[row for row in group if len(row.tokens)] for group in trial.groups or trial.dataset[:1]]
    if not any(groups):
        return [], []
    group = max(groups, key=lambda rows: len({row.reward for row in rows}))
    if trial.is_offline:
        labels = ("chosen", "rejected") if trial.cfg.algorithm.name == "dpo" else ("",)
        return [_whole(trial, row, label) for row, label in zip(last_rows(group), labels, strict=False)], []
    ranked = sorted(last_rows(group), key=lambda row: -(row.reward or 0))
    if len(ranked) > 2 * _SHOWN_AT_EACH_END:
        ranked = ranked[:_SHOWN_AT_EACH_END] + ranked[-_SHOWN_AT_EACH_END:]
    best = (ranked or group)[0]
    return [_whole(trial, best, "")], [Example(_outcome(row), [(row.completion, False)]) for row in ranked]


def _whole(trial: Trial, row: Experience, label: str) -> Example:
    runs = groupby(zip(row.tokens.tolist(), row.action_mask.tolist(), strict=True), itemgetter(1))
    pieces = [(trial.policy.tokenizer.decode([token for token, _ in run]), trained) for trained, run in runs]
    counts = f"{row.action_mask.sum()} of {len(row.tokens)} tokens"
    return Example(f"{label}, {counts}" if label else counts, pieces)


def _outcome(episode: Experience) -> str:
    score = f"{episode.reward:.3g}" if episode.scored else "unscored"
    return score if episode.finish_reason == "stop" else f"{score}, {'error' if episode.failed else 'cut'}"
