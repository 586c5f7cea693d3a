"""`ding-llm compare`."""

import argparse

from ding_llm._core.log import printable
from ding_llm.errors import InputError

from .command import Command


def _compare(
    words: list[str],
    baseline: str | None,
    step: int | None,
    eval_set: str | None,
    plot: str | None,
    flips: int,
    all_pairs: bool,
) -> int:
    if not words:
        raise InputError("Name the folders of some runs, or of a sweep: ding-llm compare runs/a runs/b.")
    from ding_llm.runs import compare

    comparison = compare(*words, baseline=baseline, step=step, eval_set=eval_set)
    print(comparison.text(flips, all_pairs))
    if plot:
        comparison.save_plot(plot)
        print(printable(f"\nThe curves are in {plot}."))
    return 0


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--baseline", metavar="NAME", help="compare each setting only with this one: its letter, or a run's folder")
    add("--step", type=_whole, metavar="N", help="use the evaluation at this step, also of unfinished runs")
    add("--set", dest="eval_set", metavar="NAME", help="use only this one of eval.sets")
    add("--plot", metavar="FILE", help="write the curves to a .png, .svg or .pdf file")
    add("--flips", type=_whole, default=3, metavar="N", help="flipped problems to list in each direction (default 3)")
    add("--all-pairs", action="store_true", help="of many settings, show every pair, and not only those of the best")


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number. Give one from 0 up.")
    return int(text)


COMPARE = Command(
    _compare,
    "say which settings are better, with intervals over seeds and problems",
    "FOLDER ... [OPTION ...]",
    "It finds the runs in the folders, groups those that differ only in their seeds, and compares their last "
    "evaluations.",
    ["runs/sweep --plot curves.png", "runs/a runs/b", "runs/sweep --baseline A --step 100"],
    _add_options,
    takes_settings=False,
)
