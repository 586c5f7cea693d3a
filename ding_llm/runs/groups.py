"""Sorts runs into groups that differ only in their seeds, and chooses the evaluation by which each is compared."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from ding_llm.display.markup import clipped, counted
from ding_llm.errors import InputError

from . import settings
from .lines import parse
from .results import Evaluation, Result, shown_path
from .run import Run, find_runs
from .settings import Values, as_text

Source: TypeAlias = "Run | str | os.PathLike[str] | Iterable[Source]"
Finals: TypeAlias = dict[Result, Evaluation]
_VALUE_CHARS = 60
_MOST_NAMES = 6


@dataclass(eq=False)
class Group:
    values: Values
    """All that may change its result."""
    scoring: Values
    conditions: Values
    finals: Finals = field(default_factory=dict)
    """Its runs by rising seed, each with the evaluation that is compared."""
    left_out: list[Result] = field(default_factory=list)
    shown: Values = field(default_factory=dict)
    """The values that set it apart."""

    @property
    def is_fixed(self) -> bool:
        return any(result.is_fixed for result in self.finals)

    @property
    def label(self) -> str:
        words = [f"{key}={clipped(as_text(value), _VALUE_CHARS)}" for key, value in self.shown.items()]
        return " ".join(words) or shown_path(Path(os.path.commonpath([result.run.folder for result in self.finals])))


def runs_in(sources: Iterable[Source], notes: list[str]) -> list[Run]:
    """Each run once, in the order of the sources, where a source may be a list of further ones."""
    found: dict[str, Run] = {}
    for source in sources:
        if isinstance(source, Run):
            runs = [source]
        elif isinstance(source, str | os.PathLike):
            runs = _runs_below(Path(source).expanduser(), notes)
        else:
            runs = runs_in(source, notes)
        for run in runs:
            found.setdefault(os.path.realpath(run.folder), run)
    return list(found.values())


def choose_finals(results: Sequence[Result], step: int | None, notes: list[str]) -> Finals:
    """The last evaluation of each finished run, or that at `step` of each run that has one. Never the best one."""
    if step is None and not any(run.is_finished and run.evaluations and not run.is_fixed for run in results):
        begun = [set(result.evaluations) for result in results if any(result.evaluations)]
        if step := max(set.intersection(*begun), default=None) if begun else None:
            notes.append(f"No run has finished, so they are compared at step {step}, which may not be how they end.")
        step = step or None
    finals, reasons = {}, defaultdict(list)
    for result in results:
        evaluation = result.evaluations.get(result.last_step if step is None or result.is_fixed else step)
        if not result.evaluations:
            reasons["without an evaluation"].append(result.name)
        elif step is None and not result.is_finished:
            reasons["that did not finish"].append(f"{result.name} (at step {result.last_step})")
        elif evaluation is None:
            reasons[f"without an evaluation at step {step}"].append(result.name)
        elif evaluation.score is None:
            reasons["whose evaluation has no score"].append(result.name)
        else:
            finals[result] = evaluation
    causes = [f"{counted(len(names), 'run')} {reason}: {_listed(names)}" for reason, names in reasons.items()]
    if not finals:
        raise InputError(
            f"There is nothing to compare. Found {'; '.join(causes)}. Train with eval.path or eval.split to the end, "
            "or score a saved model: ding-llm eval RUN eval.path=FILE."
        )
    notes += [f"Left out {cause}." for cause in causes]
    return finals


def grouped(results: Sequence[Result], finals: Finals, metric: str, notes: list[str]) -> list[Group]:
    """The groups that have a run to compare. No seed is twice in a group."""
    scorers = {result: _scorers(evaluation) for result, evaluation in finals.items()}
    has_other_scorers = len({as_text(names) for names in scorers.values() if names is not None}) > 1
    groups: dict[str, Group] = {}
    for result in results:
        # A later evaluation has its own reward and sampling, but takes its loss and reference from the run.
        measured = result.values if metric == "loss" else result.own_values
        values, scoring = settings.effective(result.values), settings.scoring(measured, metric)
        if has_other_scorers:  # A script gives its reward to the evaluator, and the config does not show it.
            scoring["reward function"] = scorers.get(result) or _scorers_of_any(result)
        conditions = settings.conditions(measured, metric)
        key = as_text([result.is_fixed, values, scoring, conditions])
        group = groups.setdefault(key, Group(values, scoring, conditions))
        if result in finals:
            group.finals[result] = finals[result]
        else:
            group.left_out.append(result)
    joined = _joined_across_speeds(list(groups.values()), notes)
    found = [part for group in joined if group.finals for part in _without_repeats(group, notes)]
    _set_apart(found)
    return found


def _runs_below(folder: Path, notes: list[str]) -> list[Run]:
    """By path, but the runs of a sweep in the order of its values."""
    runs = {run.folder: run for run in sorted(find_runs(folder), key=lambda run: run.folder)}
    if not runs:
        cause = "holds no run" if folder.is_dir() else "is no folder"
        raise InputError(f"{folder} {cause}. Name the `out` of runs or of a sweep, or a folder that holds some.")
    parents = dict.fromkeys(path.parent for path in runs if path.parent.is_relative_to(os.path.abspath(folder)))
    planned = [parent / name for parent in parents for name in _planned_names(parent)]
    if missing := [shown_path(path) for path in planned if path not in runs]:
        notes.append(
            f"Left out {counted(len(missing), 'run')} that failed at the start or did not begin: {_listed(missing)}."
        )
    return [runs[path] for path in dict.fromkeys([*planned, *runs]) if path in runs]


def _planned_names(folder: Path) -> list[str]:
    """The names of a sweep's runs; none for another folder."""
    record = folder / "sweep.json"
    return list((parse(record.read_bytes()) or {}).get("runs", ())) if record.is_file() else []


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _scorers(evaluation: Evaluation) -> list[str] | None:
    return (
        sorted({name for scores in evaluation.sets.values() for name in scores.scored_by}) if evaluation.sets else None
    )


def _scorers_of_any(result: Result) -> list[str] | None:
    return next(map(_scorers, result.evaluations.values()), None)


def _joined_across_speeds(groups: Sequence[Group], notes: list[str]) -> list[Group]:
    """Join the groups that differ only in keys of speed, as when a sweep goes on with smaller micro-batches.

    If one seed was run with several of their values, those are what the user compares, and the groups stay apart.
    """
    families: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        values = {key: value for key, value in group.values.items() if not settings.is_of_speed(key)}
        families[as_text([group.is_fixed, values, group.scoring, group.conditions])].append(group)
    found = []
    for family in families.values():
        seeds = [seed for group in family for seed in {result.seed for result in [*group.finals, *group.left_out]}]
        keys = settings.differing([group.values for group in family])
        if not keys or len(set(seeds)) < len(seeds):
            found += family
            continue
        mixed = {key: " or ".join(dict.fromkeys(as_text(group.values.get(key)) for group in family)) for key in keys}
        finals = {result: final for group in family for result, final in group.finals.items()}
        left_out = [result for group in family for result in group.left_out]
        found.append(replace(family[0], values=family[0].values | mixed, finals=finals, left_out=left_out))
        names = _listed([result.name for result in [*finals, *left_out]])
        notes.append(f"{names} count as seeds of one setting, though they differ in {', '.join(keys)}.")
    return found


def _without_repeats(group: Group, notes: list[str]) -> list[Group]:
    """A copy of a run counts once. Runs with one config and seed but other results differ in something else."""
    kept: Finals = {}
    # Of several evaluations of one model, that with the most replies stands for it.
    for result, final in sorted(group.finals.items(), key=lambda item: (not item[1].sets, -_replies(item[1]))):
        twin = next((other for other in kept if _is_repeat(result, final, other, kept[other])), None)
        if twin:
            notes.append(f"Left out {result.name}, as {twin.name} scores the same model.")
        else:
            kept[result] = final
    results = [result for result in group.finals if result in kept]
    places: list[Callable[[Result], Any]] = [
        lambda result: None,
        lambda result: shown_path(result.origin.folder.parent),
        lambda result: result.name,
    ]
    place = next(place for place in places if len({(place(run), run.seed) for run in results}) == len(results))
    parts: dict[Any, Group] = {}
    for result in results:
        values = group.values if place(result) is None else group.values | {"folder": place(result)}
        parts.setdefault(place(result), Group(values, group.scoring, group.conditions)).finals[result] = kept[result]
    for name, part in parts.items():
        part.finals = dict(sorted(part.finals.items(), key=lambda item: item[0].seed))
        part.left_out = [result for result in group.left_out if place(result) == name]
    if len(parts) > 1:
        notes.append(
            f"{' and '.join(parts)} have the same settings and share a seed, but their results differ. They are kept "
            "apart, as their code or data may differ. Further runs of one setting need other values of `seed`."
        )
    return list(parts.values())


def _replies(evaluation: Evaluation) -> int:
    return int(evaluation.figures.get("samples", 0))


def _is_repeat(result: Result, final: Evaluation, other: Result, other_final: Evaluation) -> bool:
    if result.is_fixed or os.path.samefile(result.origin.folder, other.origin.folder):
        return True
    same_rewards = final.rewards == other_final.rewards or not (final.sets and other_final.sets)
    return result.seed == other.seed and final.score == other_final.score and same_rewards


def _set_apart(groups: Sequence[Group]) -> None:
    """Give each group the values that its label shows. A model that was not trained here goes by its path."""
    for is_fixed in (False, True):
        alike = [group for group in groups if group.is_fixed == is_fixed]
        keys = ["model.path"] * is_fixed + settings.differing([group.values for group in alike])
        for group in alike:
            group.shown = {key: group.values.get(key) for key in keys if key != "folder" or key in group.values}
    for group, twins in [(group, [other for other in groups if other.shown == group.shown]) for group in groups]:
        measured = [twin.scoring | twin.conditions for twin in twins]
        group.shown |= {key: (group.scoring | group.conditions).get(key) for key in settings.differing(measured)}
