"""Reads run folders, also while they are being written. It does not import torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from ding_llm._core.yaml_text import as_yaml, read_run_config
from ding_llm.display import Rollouts
from ding_llm.display.curves import plot, plots, points
from ding_llm.display.markup import code, counted, details, dim, facts, number, page
from ding_llm.display.rollouts import cards
from ding_llm.display.tokens import token_texts
from ding_llm.errors import InputError, first_line
from ding_llm.scrub import scrubbed

from .lines import Indexed, Records
from .tokenizer import find_tokenizer

_LOGS = ("metrics.jsonl", "rollouts.jsonl", "evals.jsonl", "eval_rollouts.jsonl")


class Run:
    """A view of a run folder. Each access gives what the files hold by then, and reads only what is new."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.abspath(Path(folder).expanduser()))
        if not _is_run(self.folder):
            inside = next((each for each in sorted(self.folder.glob("*")) if _is_run(each)), None)
            hint = f"Did you mean {inside}?" if inside else "Name the `out` of a run that has logged a step."
            raise InputError(f"{folder} holds no run. {hint}")
        self._metrics, self._evals = Records(self.folder / "metrics.jsonl"), Records(self.folder / "evals.jsonl")
        self._rollouts = Indexed(self.folder / "rollouts.jsonl", "step")
        self._eval_rollouts = Indexed(self.folder / "eval_rollouts.jsonl", "train_iter")
        self._tokenizer: tuple[Any, Any] = None, None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def config(self) -> dict[str, Any]:
        """`config.yaml` as nested dicts, without secrets; empty if it is absent or damaged, which `notes` then says."""
        return self._read_config()[0]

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
        """Those that have rollouts."""
        return self._rollouts.values()

    def rollouts(self, step: int | None = None, group: int | str | None = None) -> Rollouts:
        """The lines of `rollouts.jsonl` for a step, by default the latest, or for one of its groups."""
        lines = _lines_at(self._rollouts, step)
        return Rollouts(
            (each for each in lines if group is None or str(each.get("group")) == str(group)), self.tokenizer
        )

    def groups(self, step: int | None = None) -> list[Rollouts]:
        """`rollouts(step)`, split by group."""
        rollouts, groups = self.rollouts(step), dict[str, Rollouts]()
        for each in rollouts:
            groups.setdefault(str(each.get("group")), rollouts[:0]).append(each)
        return list(groups.values())

    def eval_rollouts(self, train_iter: int | None = None) -> Rollouts:
        """The lines of `eval_rollouts.jsonl` for an evaluation, by default the latest."""
        return Rollouts(_lines_at(self._eval_rollouts, train_iter), self.tokenizer)

    def search(self, text: str, step: int | None = None, limit: int | None = 100) -> Rollouts:
        """Up to `limit` whole replies or episodes whose prompt or text holds `text` in any case, latest step first."""
        wanted = text.lower()
        found = (
            rows
            for rows in _episodes(self._rollouts.read(step))
            if any(wanted in each.lower() for row in rows for each in _texts(row))
        )
        return Rollouts((row for rows in islice(found, limit) for row in rows), self.tokenizer)

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` from the folder, the model's folder or the Hub's cache; None if none has it."""
        model = self._setting("model", "path")
        if self._tokenizer[1] is None or self._tokenizer[0] != model:
            self._tokenizer = model, find_tokenizer(self.folder, model and str(model))
        return self._tokenizer[1]

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds; without a tokenizer, its id in brackets."""
        return token_texts(tokens, self.tokenizer)

    @property
    def notes(self) -> list[str]:
        """What a reader should know, in words: damaged lines among those read so far, or a missing tokenizer."""
        notes = self._read_config()[1]
        for file in (self._metrics, self._evals, self._rollouts, self._eval_rollouts):
            if file.damaged:
                notes.append(f"Left out {counted(len(file.damaged), 'damaged line')} of {file.path.name}.")
        if any(each.path.exists() for each in (self._rollouts, self._eval_rollouts)) and self.tokenizer is None:
            model = self._setting("model", "path") or "the model"
            notes.append(f"No tokenizer.json of {model} is on this machine, so tokens are shown by their ids.")
        return notes

    def __repr__(self) -> str:
        shown = ", ".join(f"{name} {number(value)}" for name, value in self._facts(self.metrics))
        return f"<Run {self.name}: {shown}>"

    def _repr_html_(self) -> str:
        metrics, evals, latest = self.metrics, self.evals, self.rollouts()
        scores = {name: points(evals, name, "train_iter") for name in ("reward", "greedy_reward", "loss")}
        held_out = "".join(plot(f"held-out {name}", each, "train_iter") for name, each in scores.items() if each)
        return page(
            facts([("run", self.name), *self._facts(metrics)]),
            plots(metrics),
            f'<div class="d-plots">{held_out}</div>' if held_out else "",
            details("rollouts of the latest step", cards(latest, latest.tokenizer, 2)) if latest else "",
            details("config", code(as_yaml(self.config))),
            *(f"<div>{dim(each)}</div>" for each in self.notes),
        )

    def _facts(self, metrics: list[dict[str, Any]]) -> list[tuple[str, Any]]:
        found = {"model": self._setting("model", "path"), "algorithm": self._setting("algorithm", "name")}
        found["steps"] = len(metrics)
        for name in ("reward", "loss"):
            if series := points(metrics, name):
                found[name] = " → ".join(number(value) for _, value in (series[:1] + series[1:][-1:]))
                break
        return [(name, value) for name, value in found.items() if value is not None]

    def _setting(self, section: str, key: str) -> Any:
        values = self.config.get(section)
        return values.get(key) if isinstance(values, dict) else None

    def _read_config(self) -> tuple[dict[str, Any], list[str]]:
        try:
            tree = deepcopy(_parsed_config((self.folder / "config.yaml").read_bytes()))
        except FileNotFoundError:
            return {}, []
        except (OSError, ValueError, RecursionError) as error:
            return {}, [f"config.yaml cannot be read: {first_line(error)}"]
        if not isinstance(tree, dict):
            return {}, ["config.yaml holds no settings."]
        later = tree.get("version", 1) != 1
        return tree, ["A later release wrote this run, so parts of it may not be shown."] if later else []


def find_runs(root: str | os.PathLike[str] = "runs") -> list[Run]:
    """The runs in `root` and at any depth below it, the last written first. A `root` that is absent has none."""
    found, seen = {}, set()
    for folder, children, _ in os.walk(Path(root).expanduser(), followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        skipped = {"__pycache__", "node_modules", "site-packages"}
        if _is_run(Path(folder)):
            skipped |= {"checkpoints", "model", "tensorboard"}
            with suppress(OSError, InputError):  # It was removed meanwhile.
                files = [each for name in (*_LOGS, "config.yaml") if (each := Path(folder, name)).exists()]
                found[Run(folder)] = max((each.stat().st_mtime for each in files), default=0)
        children[:] = sorted(each for each in children if not each.startswith(".") and each not in skipped)
    return sorted(found, key=found.__getitem__, reverse=True)


@lru_cache(256)
def _parsed_config(content: bytes) -> Any:
    return scrubbed(read_run_config(content.decode("utf-8-sig")))  # Release 0.1.0 stored secrets.


def _is_run(folder: Path) -> bool:
    """A `config.yaml` alone may be anyone's."""
    if any(os.path.isfile(folder / name) for name in _LOGS):
        return True
    return os.path.isfile(folder / "config.yaml") and any(
        os.path.isdir(folder / name) for name in ("checkpoints", "tensorboard")
    )


def _lines_at(file: Indexed, value: int | None) -> list[dict[str, Any]]:
    return [line for each in (file.values()[-1:] if value is None else [value]) for line in file.read(each)]


def _episodes(lines: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    rows = []
    for line in lines:
        rows.append(line)
        if not line.get("continued"):
            yield rows
            rows = []


def _texts(value: Any) -> Iterator[str]:
    """All that was said, without the names of fields and roles."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        said = ("prompt", "completion", "messages", "content", "text", "tool_calls", "function", "name")
        yield from _texts([value.get(key) for key in said] + [str(value.get("arguments", ""))])
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
