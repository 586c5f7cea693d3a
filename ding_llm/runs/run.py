"""Reads run folders, also while they are being written. It does not import torch."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from ding_llm._core.image_refs import FOLDER, resolved
from ding_llm._core.yaml_text import as_yaml, read_run_config
from ding_llm.display import Rollouts
from ding_llm.display.curves import plot, plots, points
from ding_llm.display.markup import code, counted, details, dim, facts, number, page
from ding_llm.display.rollouts import Outcome, cards
from ding_llm.display.search import Search
from ding_llm.display.tokens import token_texts
from ding_llm.errors import InputError, first_line
from ding_llm.scrub import scrubbed

from .episodes import Episode, episodes_of
from .lines import Indexed, Merged, Records
from .status import Status, read_status
from .tokenizer import find_tokenizer

_LOGS = ("metrics.jsonl", "rollouts.jsonl", "evals.jsonl", "eval_rollouts.jsonl")
_OF_TRAINING = ("metrics.jsonl", "checkpoints", "tensorboard")


class Run:
    """A view of a run folder. Each access gives what the files hold by then, and reads only what is new."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.abspath(Path(folder).expanduser()))
        if not _is_run(self.folder):
            inside = next(filter(_is_run, sorted(self.folder.glob("*"))), None)
            hint = f"Did you mean {inside}?" if inside else "Name the `out` of a run that has logged a step."
            raise InputError(f"{folder} holds no run. {hint}")
        self._metrics = Records(self.folder / "metrics.jsonl")
        self._evals = Records(self.folder / "evals.jsonl")
        self._rollouts = Indexed(self.folder / "rollouts.jsonl", "step")
        self._eval_rollouts = Indexed(self.folder / "eval_rollouts.jsonl", "train_iter")
        self._trained_later = Merged(self.folder / "trained_later.jsonl", "trained")
        self._tokenizer: Any = None
        self._tokenizer_model: Any = None  # The `model.path` that it was found for.

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def config(self) -> dict[str, Any]:
        """`config.yaml` as nested dicts, without secrets; empty if it is absent or damaged, which `notes` then says."""
        return self._read_config()[0]

    @property
    def status(self) -> Status:
        """Whether it is under way or how it ended, and how many steps it is to make."""
        if recorded := read_status(self.folder):
            return recorded
        if self.evals and not any((self.folder / name).exists() for name in _OF_TRAINING):
            return Status("evaluation", None)
        steps = self._setting("train", "steps")
        return Status("unknown", steps if isinstance(steps, int) else None)

    @property
    def progress(self) -> str:
        """Its last step, such as "14 of 30"; empty for an evaluation."""
        status, metrics = self.status, self.metrics
        if status.state == "evaluation":
            return ""
        last = metrics[-1].get("step", len(metrics)) if metrics else 0
        return f"{last} of {status.steps}" if status.steps else str(last)

    @property
    def edition(self) -> object:
        """A value that changes when rollouts are taken back: the run has resumed, or another has taken its place."""
        return self._rollouts.edition()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, one for each step."""
        return self._metrics.read()

    @property
    def evals(self) -> list[dict[str, Any]]:
        """The lines of `evals.jsonl`."""
        return self._evals.read()

    @property
    def steps(self) -> list[int]:
        """The steps that have rollouts."""
        return self._rollouts.values()

    def rollouts(self, step: int | None = None, group: int | str | None = None) -> Rollouts:
        """The lines of `rollouts.jsonl` for a step, by default the latest, or for one of its groups."""
        lines = _lines_at(self._rollouts, step)
        if group is not None:
            lines = [line for line in lines if str(line.get("group")) == str(group)]
        return self._shown(lines)

    def groups(self, step: int | None = None) -> list[Rollouts]:
        """`rollouts(step)`, split by group."""
        rollouts = self.rollouts(step)
        groups: dict[str, list[dict[str, Any]]] = {}
        for line in rollouts:
            groups.setdefault(str(line.get("group")), []).append(line)
        return [Rollouts(lines, rollouts.tokenizer) for lines in groups.values()]

    def eval_rollouts(self, train_iter: int | None = None) -> Rollouts:
        """The lines of `eval_rollouts.jsonl` for an evaluation, by default the latest."""
        return self._shown(_lines_at(self._eval_rollouts, train_iter))

    def search(
        self, text: str, step: int | None = None, limit: int | None = 100, *, replies_only: bool = False
    ) -> Rollouts:
        """Up to `limit` whole replies or episodes whose prompt or text holds `text` in any case, latest step first.

        With `replies_only`, it looks only in what the model wrote.
        """
        search = Search(text, replies_only)
        found: list[Episode] = []
        outcomes: dict[str, Outcome] = {}
        for _, of_step in groupby(self._rollouts.read(step), lambda line: line["step"]):
            lines = Rollouts(of_step)
            if matches := list(filter(search.finds, episodes_of(lines))):
                found += matches
                outcomes |= lines.outcomes
            if limit is not None and len(found) >= limit:
                break
        rows = self._shown(row for rows in found[:limit] for row in rows)
        return Rollouts(rows, rows.tokenizer, outcomes=outcomes, search=search)

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` from the folder, the model's folder or the Hub's cache; None if none has it."""
        model = self._setting("model", "path")
        if self._tokenizer is None or self._tokenizer_model != model:
            self._tokenizer = find_tokenizer(self.folder, str(model) if model else None)
            self._tokenizer_model = model
        return self._tokenizer

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds; without a tokenizer, its id in brackets."""
        return token_texts(tokens, self.tokenizer)

    @property
    def notes(self) -> list[str]:
        """What a reader should know, in words: damaged lines among those read so far, or a missing tokenizer."""
        notes = self._read_config()[1]
        for file in (self._metrics, self._evals, self._rollouts, self._eval_rollouts, self._trained_later):
            if file.damaged:
                notes.append(f"Left out {counted(len(file.damaged), 'damaged line')} of {file.path.name}.")
        if any(file.path.exists() for file in (self._rollouts, self._eval_rollouts)) and self.tokenizer is None:
            model = self._setting("model", "path") or "the model"
            notes.append(f"No tokenizer.json of {model} is on this machine, so tokens are shown by their ids.")
        return notes

    def __repr__(self) -> str:
        shown = ", ".join(f"{name} {number(value)}" for name, value in self._facts(self.metrics))
        return f"<Run {self.name}: {shown}>"

    def _repr_html_(self) -> str:
        metrics, evals, latest = self.metrics, self.evals, self.rollouts()
        scores = {name: points(evals, name, "train_iter") for name in ("reward", "greedy_reward", "loss")}
        held_out = "".join(plot(f"held-out {name}", series, "train_iter") for name, series in scores.items() if series)
        return page(
            facts([("run", self.name), *self._facts(metrics)]),
            plots(metrics),
            f'<div class="d-plots">{held_out}</div>' if held_out else "",
            details("rollouts of the latest step", cards(latest, latest.tokenizer, 2)) if latest else "",
            details("config", code(as_yaml(self.config))),
            *(f"<div>{dim(note)}</div>" for note in self.notes),
        )

    def _shown(self, lines: Iterable[dict[str, Any]]) -> Rollouts:
        """The lines, with the `Path` of its file for each image, and with `trained` as later steps have left it."""
        rows = [resolved(line, self.folder.joinpath) for line in lines]
        if waiting := [row for row in rows if isinstance(row.get("id"), str) and not row.get("trained")]:
            later = self._trained_later.find(row["id"] for row in waiting)
            for row in waiting:
                row["trained"] = later.get(row["id"], row.get("trained"))
        return Rollouts(rows, self.tokenizer)

    def _facts(self, metrics: list[dict[str, Any]]) -> list[tuple[str, Any]]:
        found = {"model": self._setting("model", "path"), "algorithm": self._setting("algorithm", "name")}
        state = self.status.state
        found |= {"state": None if state == "unknown" else state, "steps": self.progress or None}
        for name in ("reward", "loss"):
            if series := points(metrics, name):
                ends = series if len(series) == 1 else [series[0], series[-1]]
                found[name] = " → ".join(number(value) for _, value in ends)
                break
        return [(name, value) for name, value in found.items() if value is not None]

    def _setting(self, section: str, key: str) -> Any:
        values = self.config.get(section)
        return values.get(key) if isinstance(values, dict) else None

    def _read_config(self) -> tuple[dict[str, Any], list[str]]:
        """The settings, and any notes on what is wrong with their file."""
        try:
            tree = deepcopy(_parsed_config((self.folder / "config.yaml").read_bytes()))
        except FileNotFoundError:
            return {}, []
        except (OSError, ValueError, RecursionError) as error:
            return {}, [f"config.yaml cannot be read: {first_line(error)}"]
        if not isinstance(tree, dict):
            return {}, ["config.yaml holds no settings."]
        if tree.get("version", 1) != 1:
            return tree, ["A later release wrote this run, so parts of it may not be shown."]
        return tree, []


def find_runs(root: str | os.PathLike[str] = "runs") -> list[Run]:
    """The runs in `root` and at any depth below it, the last written first. A `root` that is absent has none."""
    last_written: dict[Run, float] = {}
    seen = set()
    for folder, children, _ in os.walk(Path(root).expanduser(), followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # Links may form a loop.
            children.clear()
            continue
        seen.add(real)
        skipped = {"__pycache__", "node_modules", "site-packages"}
        if _is_run(Path(folder)):
            skipped |= {"checkpoints", "model", "tensorboard", FOLDER}
            with suppress(OSError, InputError):  # It was removed meanwhile.
                files = [Path(folder, name) for name in (*_LOGS, "config.yaml")]
                last_written[Run(folder)] = max((file.stat().st_mtime for file in files if file.exists()), default=0)
        children[:] = sorted(child for child in children if not child.startswith(".") and child not in skipped)
    return sorted(last_written, key=lambda run: last_written[run], reverse=True)


@lru_cache(256)
def _parsed_config(content: bytes) -> Any:
    return scrubbed(read_run_config(content.decode("utf-8-sig")))  # Release 0.1.0 stored secrets.


def _is_run(folder: Path) -> bool:
    """Whether the folder holds a run. A `config.yaml` alone may be anyone's."""
    if any(os.path.isfile(folder / name) for name in _LOGS):
        return True
    return os.path.isfile(folder / "config.yaml") and any(
        os.path.isdir(folder / name) for name in ("checkpoints", "tensorboard")
    )


def _lines_at(file: Indexed, value: int | None) -> list[dict[str, Any]]:
    """The lines of one step or evaluation; by default, of the latest."""
    if value is None:
        value = max(file.values(), default=None)
    return [] if value is None else list(file.read(value))
