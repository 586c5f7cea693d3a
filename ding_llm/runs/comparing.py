"""`compare`: from run folders to a `Comparison`."""

import os
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean
from string import ascii_uppercase

from ding_llm.display.markup import counted
from ding_llm.errors import InputError, suggest

from . import tables, verdicts
from .comparison import Comparison
from .findings import Difference, Point, Setting
from .groups import Finals, Group, Source, choose_finals, grouped, runs_in
from .results import Evaluation, Result, shown_path
from .run import Run
from .settings import differing, from_variables
from .uncertainty import Contrast, Scale, Scores, score_interval


def compare(
    *runs: Source,
    baseline: Run | str | os.PathLike[str] | None = None,
    step: int | None = None,
    eval_set: str | None = None,
) -> Comparison:
    """Group runs by the settings that differ, and say which settings are better on the held-out problems.

    Each of `runs` is a `Run`, a folder that is or holds runs, or a list of those. Every pair of settings is compared,
    or each setting with the `baseline`: a letter, or the folder of its runs or of one of them. Runs count with their
    last evaluation, or with that at the optimizer step `step`. `eval_set` chooses one of `eval.sets`.
    """
    notes: list[str] = []
    results = _results(runs_in(runs, notes), eval_set, notes)
    finals = choose_finals(results, step, notes)
    metric = _metric(finals)
    groups = grouped(results, finals, metric, notes)
    problems = tables.common_problems({run: final for group in groups for run, final in group.finals.items()}, notes)
    figures = next(iter(finals.values())).figures
    count = sum(map(len, problems.values())) or figures.get("problems", figures.get("rows", 0))

    analysis = _Analysis(groups, problems)
    pairs = _pairs(analysis.settings, baseline)
    differences = analysis.differences(pairs, metric, count)
    notes += analysis.notes(metric)
    return Comparison(metric, count, list(analysis.settings.values()), differences, notes)


class _Analysis:
    """The groups' scores on the common problems."""

    def __init__(self, groups: Sequence[Group], problems: tables.Problems) -> None:
        self._problems = problems
        self._peers = {group: [other for other in groups if other.scoring == group.scoring] for group in groups}
        self._scales = {
            group: tables.scale_of(final for peer in peers for final in peer.finals.values())
            for group, peers in self._peers.items()
        }
        self._scores = {group: self._scored(group, list(group.finals.values()))[0] for group in groups}
        self.settings = {group: self._setting(group, _letter(number)) for number, group in enumerate(groups)}

    def differences(self, pairs: Sequence[tuple[Group, Group]], metric: str, problems: int) -> list[Difference]:
        comparisons = sum(first.scoring == second.scoring for first, second in pairs)
        found = []
        for first, second in pairs:
            pair = self.settings[first], self.settings[second]
            if keys := differing([first.scoring, second.scoring]):
                found.append(verdicts.incomparable(*pair, keys, metric))
                continue
            scale, peers = self._scales[first], [self._scores[peer] for peer in self._peers[first]]
            contrast = Contrast(self._scores[first], self._scores[second], scale, comparisons, peers)
            flips = []
            if contrast.first.sets and contrast.second.sets:
                flips = tables.flips([*first.finals.values()], [*second.finals.values()], self._problems, scale)
            found.append(verdicts.judged(pair, (first, second), contrast, metric, problems, flips))
        return found

    def notes(self, metric: str) -> list[str]:
        """What a reader of the scores should know. A note that holds for several settings is given once."""
        names: dict[str, list[str]] = {}
        for group, setting in self.settings.items():
            for note in _notes_on(group, self._scores[group], metric):
                names.setdefault(note, []).append(setting.name)
        return [f"{', '.join(letters)}: {note}" for note, letters in names.items()]

    def _scored(self, group: Group, evaluations: Sequence[Evaluation]) -> tuple[Scores, Scale]:
        """From an evaluation of each of the group's runs. An early one may have rewards that the last ones lack."""
        finals = [final for peer in self._peers[group] for final in peer.finals.values()]
        scale = tables.scale_of([*evaluations, *finals])
        seeds = [] if group.is_fixed else [result.seed for result in group.finals]
        return tables.scores_of(seeds, evaluations, self._problems, scale), scale

    def _setting(self, group: Group, name: str) -> Setting:
        scores = self._scores[group]
        set_scores = {key: float(table.mean()) for key, table in zip(self._problems, scores.sets, strict=False) if key}
        return Setting(
            name=name,
            label=group.label,
            values=group.shown,
            runs=[result.run for result in group.finals],
            seeds=list(scores.seeds),
            score=score_interval(scores, self._scales[group]),
            run_scores=scores.means.tolist(),
            set_scores=set_scores,
            steps=[final.step for final in group.finals.values()],
            curve=self._curve(group),
            left_out=[result.run for result in group.left_out],
        )

    def _curve(self, group: Group) -> list[Point]:
        """The evaluations that all its runs have, and then the one that is compared."""
        shared = set.intersection(*(set(result.evaluations) for result in group.finals))
        end = min(final.step for final in group.finals.values())
        earlier = [[result.evaluations[step] for result in group.finals] for step in sorted(shared) if step < end]
        points = []
        for evaluations in [*earlier, list(group.finals.values())]:
            if all(evaluation.score is not None for evaluation in evaluations):
                times = [evaluation.seconds for evaluation in evaluations if evaluation.seconds is not None]
                step = fmean(evaluation.step for evaluation in evaluations)
                score = score_interval(*self._scored(group, evaluations))
                points.append(Point(step, fmean(times) if len(times) == len(evaluations) else None, score))
        return points


def _results(runs: Sequence[Run], eval_set: str | None, notes: list[str]) -> list[Result]:
    if not runs:
        raise InputError("There is nothing to compare. Name the folders of some runs, or of a sweep.")
    if eval_set is not None:
        keys = {key for run in runs for line in run.evals[-1:] for key in line if key.endswith("/problems")}
        if f"{eval_set}/problems" not in keys:
            names = sorted(key.removesuffix("/problems") for key in keys)
            hint = suggest(eval_set, names) if names else "These runs have no eval.sets."
            raise InputError(f"No run has a held-out set {eval_set!r}. {hint}")
    if unknown := ", ".join(shown_path(run.folder) for run in runs if not run.config):
        if not any(run.config for run in runs):
            raise InputError(f"The settings of {unknown} are unknown, as config.yaml is missing or damaged.")
        notes.append(f"Left out {unknown}: config.yaml is missing or damaged, so the settings are unknown.")
    results = [Result(run, eval_set) for run in runs if run.config]
    for result in results:
        if result.damaged_lines:
            notes.append(f"Left out {counted(result.damaged_lines, 'damaged line')} of the logs of {result.name}.")
    return results


def _metric(finals: Finals) -> str:
    names = {final.metric: result.name for result, final in finals.items()}
    if len(names) > 1:
        raise InputError(
            f"{names['loss']} is scored by its loss, and {names['reward']} by rewards. Compare each kind by itself, "
            f"or score the replies of the first: ding-llm eval {names['loss']} algorithm.name=grpo."
        )
    return next(iter(names))


def _letter(number: int) -> str:
    """A to Z, then A2 to Z2, and so on."""
    round_, place = divmod(number, len(ascii_uppercase))
    return ascii_uppercase[place] + (str(round_ + 1) if round_ else "")


def _pairs(settings: dict[Group, Setting], baseline: Run | str | os.PathLike[str] | None) -> list[tuple[Group, Group]]:
    """Each later setting against each earlier one, or against the baseline."""
    if baseline is None:
        return [(later, earlier) for earlier, later in combinations(settings, 2)]
    named = [group for group, setting in settings.items() if setting.name == baseline]
    if not named:
        folder = os.path.realpath(os.path.expanduser(baseline.folder if isinstance(baseline, Run) else baseline))
        named = [
            group
            for group, setting in settings.items()
            if any(run.folder.resolve().is_relative_to(folder) for run in [*setting.runs, *setting.left_out])
        ]
    if len(named) != 1:
        choices = "; ".join(f"{setting.name} is {setting.label}" for setting in settings.values())
        raise InputError(f"The baseline must be one setting. Give its letter, or the folder of a run: {choices}.")
    return [(group, named[0]) for group in settings if group is not named[0]]


def _notes_on(group: Group, scores: Scores, metric: str) -> Iterator[str]:
    results, finals = list(group.finals), list(group.finals.values())
    if len(scores.seeds) == 1:
        yield "with one seed, the interval is that of the run. Other seeds may score far outside it."
    elif scores.seeds and scores.sets and all((table == table[0]).all() for table in scores.sets):
        yield "all seeds have the same rewards on every problem, as when training changes nothing."
    if metric == "loss":
        yield "the loss of each row is not stored, so the intervals are over seeds, and hold only for these rows."
    elif not scores.sets:
        yield (
            "each problem's rewards were not stored, so problems are not paired, the intervals are wider, and no "
            "flips are listed. Only the config shows which problems they were. `ding-llm eval RUN` stores them."
        )
    elif not scores.spread.problems:
        yield "a set has only one problem, so the intervals hold only for these problems."
    if scores.unscored:
        yield (
            f"{scores.unscored:.1%} of the replies have no score. They count as the lowest reward, and the intervals "
            "reach as far as if they had the highest."
        )
    if trained_on := max(final.figures.get("in_training_data", 0) for final in finals):
        yield f"the score is not held out, as {trained_on} of the problems or rows are training data."
    if group.values["eval.stop_value"] is not None:
        yield "eval.stop_value ends a run at its first high score, which flatters the last one."
    if group.is_fixed and str(group.values["model.path"]).endswith("checkpoints/eval"):
        yield "this model was chosen for its held-out score, which flatters it on the same problems."
    if len(results) > 1 and (keys := from_variables(group.values)):
        yield f"{', '.join(keys)} came from a variable whose value is not stored, and may differ between the runs."
    if allowed := sorted({key for result in results for key in result.values["checkpoint.allow_changes"]}):
        yield f"{', '.join(allowed)} may have changed when a run resumed, and only the last values are known."
    if len({final.step for final in finals}) > 1:
        yield "the runs are of different lengths."
    if len(results) > 1 and (shared := _shared_steps(results)):
        yield f"the seeds share their first {counted(shared, 'step')}, so the intervals hold only from that checkpoint."
    if group.left_out:
        yield "the score is of the runs that got this far. If the setting made the others fail, that flatters it."
    timed = [result for result in results if result.metrics and len(result.evaluations) > 1]
    if any(all("eval_time" not in line for line in result.metrics) for result in timed):
        yield "the times include those of the evaluations."


def _shared_steps(results: Sequence[Result]) -> int:
    """How many steps the runs have from one parent, whose lines they hold down to the measured times."""
    shared = 0
    for lines in zip(*(result.metrics for result in results), strict=False):
        if "step_time" not in lines[0] or any(line != lines[0] for line in lines):
            break
        shared += 1
    return shared
