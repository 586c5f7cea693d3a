"""Lays the runs' rewards out by seed and problem, on the problems that all of them were scored on."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

import numpy as np

from ding_llm.display.markup import counted
from ding_llm.errors import InputError

from . import settings
from .findings import Flip
from .groups import Finals
from .results import Evaluation
from .uncertainty import Scale, Scores, Term

Problems: TypeAlias = Mapping[str, Sequence[str]]
"""The ids of each set's problems."""
_FIX = "Name only runs that share a held-out set, or score them again on one: ding-llm eval RUN eval.path=FILE."


def common_problems(finals: Finals, notes: list[str]) -> Problems:
    """The problems that every run has and some run could score. Refuses runs that have none in common."""
    stored = {result: final for result, final in finals.items() if final.sets}
    if len(stored) < len(finals):
        _check_same_source(finals)
    if not stored:
        return {}
    (first, first_final), *_ = stored.items()
    common = {name: list(rewards) for name, rewards in first_final.rewards.items()}
    for result, final in stored.items():
        common = {name: [id_ for id_ in ids if id_ in final.rewards.get(name, {})] for name, ids in common.items()}
        if not any(common.values()):
            raise InputError(
                f"{result.name} was scored on other problems than {first.name}, or on other sets. {_FIX} "
                "Of several sets, --set NAME chooses one."
            )
    count = sum(map(len, common.values()))
    most = max(sum(map(len, final.rewards.values())) for final in stored.values())
    if count < most:
        notes.append(f"The runs were not scored on the same problems. Only the {count} that all have count here.")
    scored = {
        name: [id_ for id_ in ids if any(_is_scored(final.rewards[name][id_]) for final in stored.values())]
        for name, ids in common.items()
    }
    if lost := count - sum(map(len, scored.values())):
        notes.append(f"Left out {counted(lost, 'problem')} on which no run has a scored reply.")
    if not any(scored.values()):
        raise InputError(f"The problems that these runs share have no scored reply. {_FIX}")
    return {name: ids for name, ids in scored.items() if ids}


def scale_of(evaluations: Iterable[Evaluation]) -> Scale:
    scales = [evaluation.scale for evaluation in evaluations if evaluation.scale]
    if not scales or all(scale.binary for scale in scales):
        return Scale(0.0, 1.0, bool(scales))
    return Scale(min(scale.low for scale in scales), max(scale.high for scale in scales))


def scores_of(seeds: Sequence[int], evaluations: Sequence[Evaluation], problems: Problems, scale: Scale) -> Scores:
    """From an evaluation for each seed. If one lacks its problems' rewards, only the logged figures are used."""
    if not problems or not all(_has_all(evaluation, problems) for evaluation in evaluations):
        return _logged_scores(seeds, evaluations)
    tables, unscored = [], []
    for name, ids in problems.items():
        cells = [evaluation.rewards[name][id_] for evaluation in evaluations for id_ in ids]
        tables.append(np.reshape([_mean(rewards, scale) for rewards in cells], (len(evaluations), len(ids))))
        unscored.append(fmean(rewards.count(None) / len(rewards) for rewards in cells))
    return Scores.of_sets(seeds, tables, fmean(unscored))


def flips(ours: Sequence[Evaluation], theirs: Sequence[Evaluation], problems: Problems, scale: Scale) -> list[Flip]:
    """The problems whose mean reward differs by more than half of the scale."""
    found = []
    for name, ids in problems.items():
        places = [_places(evaluations, name) for evaluations in (ours, theirs)]
        for id_ in ids:
            reward, other_reward = (
                fmean(_mean(evaluation.rewards[name][id_], scale) for evaluation in evaluations)
                for evaluations in (ours, theirs)
            )
            if abs(reward - other_reward) > (scale.high - scale.low) * (0.5 + 1e-9):
                problem = ours[0].sets[name].problems[places[0][0][id_]]
                reply = _typical_reply(ours, name, [place[id_] for place in places[0]], reward)
                other_reply = _typical_reply(theirs, name, [place[id_] for place in places[1]], other_reward)
                found.append(Flip(name, problem["prompt"], problem["answer"], reward, other_reward, reply, other_reply))
    return sorted(found, key=lambda flip: -abs(flip.reward - flip.other_reward))


def _check_same_source(finals: Finals) -> None:
    """Without a list of its problems, a run goes by the fingerprint of all its rows, or else by its config."""
    by_fingerprint = all(final.fingerprint for final in finals.values())
    sources = {
        result: {"their content": final.fingerprint}
        if by_fingerprint
        else settings.problem_source(result.own_values)
        | {"their number": final.figures.get("problems", final.figures.get("rows"))}
        for result, final in finals.items()
    }
    (first, source), *_ = sources.items()
    for result, other in sources.items():
        if keys := settings.differing([source, other]):
            raise InputError(
                f"{result.name} was scored on other rows than {first.name}: they differ in {', '.join(keys)}. {_FIX}"
            )


def _logged_scores(seeds: Sequence[int], evaluations: Sequence[Evaluation]) -> Scores:
    """The variance of a mean over runs is at most the mean of the runs' variances."""
    by_set = zip(*(evaluation.logged_terms() for evaluation in evaluations), strict=False)
    terms = tuple(Term(fmean(term.variance for term in terms), terms[0].freedom) for terms in by_set)
    shares = [
        evaluation.figures.get("unscored", 0) / max(evaluation.figures.get("samples", 0), 1)
        for evaluation in evaluations
    ]
    means = np.array([evaluation.score for evaluation in evaluations], float)
    return Scores(tuple(seeds), means, logged_terms=terms, unscored=fmean(shares))


def _has_all(evaluation: Evaluation, problems: Problems) -> bool:
    return all(evaluation.rewards.get(name, {}).keys() >= set(ids) for name, ids in problems.items())


def _is_scored(rewards: Sequence[float | None]) -> bool:
    return any(reward is not None for reward in rewards)


def _mean(rewards: Sequence[float | None], scale: Scale) -> float:
    """An unscored reply counts as the lowest reward, so that a model gains nothing from it."""
    return sum(scale.low if reward is None else reward for reward in rewards) / len(rewards)


def _places(evaluations: Sequence[Evaluation], name: str) -> list[dict[str, int]]:
    """For each evaluation, where each problem stands in the set."""
    return [
        {problem["id"]: place for place, problem in enumerate(evaluation.sets[name].problems)}
        for evaluation in evaluations
    ]


def _typical_reply(evaluations: Sequence[Evaluation], name: str, places: Sequence[int], mean: float) -> str:
    """Of the stored replies, one for each run, that whose reward is nearest to the mean."""
    candidates = [
        (evaluation.sets[name].rewards[place][:1], evaluation.sets[name].replies[place])
        for evaluation, place in zip(evaluations, places, strict=True)
    ]
    scored = [(rewards[0], reply) for rewards, reply in candidates if rewards and rewards[0] is not None]
    return min(scored, key=lambda item: abs(item[0] - mean))[1] if scored else candidates[0][1]
