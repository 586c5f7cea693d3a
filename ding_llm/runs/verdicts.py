"""Puts a difference between two settings into words."""

from collections.abc import Sequence
from math import floor, log10

from ding_llm.display.markup import counted

from .findings import Difference, Flip, Setting, Verdict
from .groups import Group
from .intervals import Estimate
from .settings import as_text, differing
from .uncertainty import MOST_PROBLEMS_FACTOR, MOST_SEEDS, Contrast, More

_ADVISED_SEEDS = 3


def incomparable(setting: Setting, other: Setting, keys: Sequence[str], metric: str) -> Difference:
    fix = (
        "Score their replies instead: ding-llm eval RUN algorithm.name=grpo."
        if metric == "loss"
        else "Give eval.sets a reward or env of its own, or score them again: ding-llm eval RUN reward=NAME."
    )
    text = (
        f"{setting.name} cannot be compared with {other.name}, as their scores mean different things: "
        f"they differ in {', '.join(keys)}. {fix}"
    )
    return Difference(setting, other, "incomparable", None, text)


def judged(
    pair: Sequence[Setting], groups: Sequence[Group], contrast: Contrast, metric: str, problems: int, flips: list[Flip]
) -> Difference:
    """The verdict on the first of the `pair` against the second."""
    setting, other = pair
    estimate = contrast.interval()
    verdict = _verdict(estimate, metric)
    figures = difference_text(estimate)
    if not contrast.spread.problems:
        figures += f" on these {'rows' if metric == 'loss' else 'problems'}"
    undecided = f"{setting.name} against {other.name} is undecided: {figures}."
    needs: list[More] = []
    if single := [side.name for side in pair if len(side.seeds) == 1]:
        needs = [More(_ADVISED_SEEDS - 1, 0)]
        sentences = [undecided, *_of_one_seed(setting, single, verdict)]
        verdict = "undecided"
    elif verdict == "undecided":
        needs = contrast.needs(problems)
        sentences = [undecided, _advice(contrast, needs)]
    else:
        sentences = [f"{setting.name} is {verdict} than {other.name}: {figures}."]
    sentences += _caveats(pair, groups)
    return Difference(setting, other, verdict, estimate, " ".join(sentences), needs, flips)


def decimals(*estimates: Estimate) -> int:
    """Three, or as many as the narrowest interval takes to show."""
    widths = [high - low for _, low, high in estimates if low is not None and high is not None]
    return min(max([3, *(1 - floor(log10(width)) for width in widths if width > 1e-7)]), 8)


def difference_text(estimate: Estimate) -> str:
    digits = decimals(estimate)
    if estimate.low is None:
        return f"{estimate.value:+.3g}"
    return f"{estimate.value:+.{digits}f} ({estimate.low:+.{digits}f} to {estimate.high:+.{digits}f})"


def _verdict(estimate: Estimate, metric: str) -> Verdict:
    if estimate.low is None or estimate.high is None or estimate.low <= 0 <= estimate.high:
        return "undecided"
    return "better" if (estimate.value > 0) == (metric == "reward") else "worse"


def _of_one_seed(setting: Setting, single: Sequence[str], of_runs: Verdict) -> list[str]:
    sentences = [] if of_runs == "undecided" else [f"In these runs, {setting.name} did {of_runs}."]
    return [
        *sentences,
        f"One seed cannot show how much runs vary, so the settings need at least {_ADVISED_SEEDS - 1} more seeds of "
        f"{' and of '.join(single)}.",
    ]


def _advice(contrast: Contrast, needs: Sequence[More]) -> str:
    spread = contrast.spread
    if not (spread.seeds or spread.problems):
        return "There is no spread to judge it by."
    if contrast.assured_size() <= 0 < contrast.first.unscored + contrast.second.unscored:
        return "The unscored replies could outweigh it, so no more seeds or problems would decide it."
    if not needs:
        limits = [f"{MOST_SEEDS} more seeds"] * bool(spread.seeds)
        limits += [f"{MOST_PROBLEMS_FACTOR} times the problems"] * bool(spread.problems)
        return f"A difference this small would take over {' and '.join(limits)}."
    text = f"If it is as large as it looks, about {' or '.join(map(_amount, needs))} would decide it"
    if not any(more.problems for more in needs) and spread.problems:
        return f"{text}; more problems alone would not."
    if not any(more.seeds for more in needs) and spread.seeds:
        return f"{text}; more seeds alone would not."
    return f"{text}; neither alone would." if all(needs[0]) else f"{text}."


def _amount(more: More) -> str:
    parts = [f"{counted(more.seeds, 'more seed')} of each"] * bool(more.seeds)
    return " and ".join(parts + [counted(more.problems, "more problem")] * bool(more.problems))


def _caveats(pair: Sequence[Setting], groups: Sequence[Group]) -> list[str]:
    ours, theirs = (group.conditions for group in groups)
    caveats = []
    if keys := differing([ours, theirs]):
        values = ", ".join(f"{key} {as_text(ours[key])} against {as_text(theirs[key])}" for key in keys)
        if keys == ["model.path"]:
            caveats.append("This holds only if the two models have the same tokenizer.")
        else:
            caveats.append(f"Their evaluations differ too, which may be the cause: {values}.")
    for side in pair:
        if side.left_out:
            caveats.append(f"This leaves out {counted(len(side.left_out), 'run')} of {side.name}.")
    return caveats
