"""`ding-llm sweep`."""

import argparse
from pathlib import Path

from ding_llm._core.log import printable
from ding_llm.errors import InputError, RunError

from .command import Command, point_to_keys
from .settings import split


def _sweep(words: list[str], variant: list[list[str]], fork: str | None, gpus_per_run: int | None) -> int:
    from ding_llm.sweep import sweep
    from ding_llm.sweep.values import parse_grid

    file, settings = split(words)
    variants = [parse_grid(own) for own in variant]
    result = sweep(file, parse_grid(settings), variants=variants, fork=fork, gpus_per_run=gpus_per_run)
    if result.finished:
        _print_comparison(result.folder)
    if result.failed:
        names = ", ".join(folder.name for folder in result.failed)
        raise RunError(f"These runs failed: {names}. The same command tries them again.")
    return 0


def _print_comparison(folder: Path) -> None:
    from ding_llm.runs import compare

    try:
        print(compare(folder), flush=True)
    except InputError as error:  # Runs without an evaluation have finished all the same.
        print(printable(str(error)), flush=True)


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--variant",
        action="append",
        nargs="*",
        default=[],
        metavar="key=a,b",
        help="the settings up to the next option are one variant's; each run has one variant",
    )
    parser.add_argument("--fork", metavar="RUN", help="start all runs from this checkpoint, or from this run's newest")
    parser.add_argument("--gpus-per-run", type=int, metavar="N", help="by default, those that a run's config needs")
    point_to_keys(parser)


SWEEP = Command(
    _sweep,
    "train each combination of some values and seeds, and compare them",
    "[CONFIG.yaml] key=a,b ... out=DIR [--variant key=a,b ...] [--fork RUN] [--gpus-per-run N]",
    "A comma separates values, unless it is within brackets, braces or quotes. The same command again does what is\n"
    "left. The exit status is 0 only if every run has finished.",
    [
        "config.yaml train.lr=1e-5,3e-5 seed=0,1,2 out=runs/lr",
        "config.yaml seed=0,1,2 out=runs/losses --variant algorithm.loss=ppo,gspo --variant train.lr=0",
        "train.steps=200 algorithm.kl_coef=0,0.01 out=runs/kl --fork runs/a/checkpoints/iteration_100",
    ],
    _add_options,
)
