"""Writes and reads `eval_scores.jsonl`, which has each problem's rewards in each evaluation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .lines import parse

FILE = "eval_scores.jsonl"
_PROMPT_CHARS = 200
_ANSWER_CHARS = 60


class SetScores(NamedTuple):
    """One held-out set in one evaluation. The three lists have an item for each problem."""

    problems: list[dict[str, Any]]
    """Its `id`, `prompt` and `answer`."""
    rewards: list[list[float | None]]
    replies: list[str]
    """The end of its first reply."""
    scored_by: list[str]


def problem_entry(fingerprint: str, prompt: str, answer: Any) -> dict[str, Any]:
    """What identifies a problem, and enough of its text to show it."""
    return {
        "id": fingerprint[:16],
        "prompt": _both_ends(prompt, _PROMPT_CHARS),
        "answer": None if answer is None else _both_ends(str(answer), _ANSWER_CHARS),
    }


def set_entry(name: str, scores: SetScores) -> dict[str, Any]:
    """A set as it is stored."""
    return {
        "name": name,
        "scored_by": scores.scored_by,
        "rewards": [[_short(reward) for reward in rewards] for rewards in scores.rewards],
        "replies": [text if len(text) <= _ANSWER_CHARS else "…" + text[-_ANSWER_CHARS:] for text in scores.replies],
        "problems": scores.problems,
    }


def score_line(file: Path, train_iter: int, per_problem: Mapping[str, Any]) -> dict[str, Any]:
    """The line to add to `file`. It leaves the problems out if the file's first line lists the same ones."""
    line = {"train_iter": train_iter, **per_problem}
    if file.exists():
        with file.open("rb") as lines:
            first = parse(lines.readline()) or {}
        if first.get("fingerprint") == line["fingerprint"]:
            line["sets"] = [{key: entry[key] for key in entry if key != "problems"} for entry in line["sets"]]
    return line


def read_sets(lines: Sequence[Mapping[str, Any]]) -> dict[int, dict[str, SetScores]]:
    """The sets of each evaluation by `train_iter` and name. One whose list of problems is lost has none."""
    listed: dict[tuple[str, int], list[dict[str, Any]]] = {}
    found: dict[int, dict[str, SetScores]] = {}
    for line in lines:
        sets = found[line["train_iter"]] = {}
        for number, entry in enumerate(line["sets"]):
            if "problems" in entry:
                listed[line["fingerprint"], number] = entry["problems"]
            if problems := listed.get((line["fingerprint"], number)):
                sets[entry["name"]] = SetScores(problems, entry["rewards"], entry["replies"], entry["scored_by"])
    return found


def _short(reward: float | None) -> float | None:
    if reward is None:
        return None
    return int(reward) if float(reward).is_integer() else float(f"{reward:.9g}")


def _both_ends(text: str, limit: int) -> str:
    """The text without its middle. What sets a problem apart may come before or after what all have in common."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"
