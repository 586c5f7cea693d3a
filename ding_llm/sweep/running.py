"""A sweep from its settings to its result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ding_llm._core.log import logger, show_logs
from ding_llm.config import ConfigLike, load_config
from ding_llm.errors import InputError, positive
from ding_llm.storage.run_folder import locked

from .jobs import Request, plan
from .processes import call_in_child, run_jobs
from .record import FINISHED, LOG
from .values import as_grid, combinations, fixed_settings


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    finished: list[Path]
    """The folder of each run that has finished, also under an earlier command."""
    failed: dict[Path, str]
    """The folder of each run that failed this time, with the cause."""


def sweep(
    config: ConfigLike = None,
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    variants: Sequence[Mapping[str, Any]] = (),
    fork: str | os.PathLike[str] | None = None,
    gpus_per_run: int | None = None,
) -> SweepResult:
    """Train each combination of some values in a folder under `out`. The same call again does what is left.

    Args:
        config: what all runs share. With `fork`, it is by default the config of that run.
        settings: a list of values for each dotted key, such as `{"train.lr": [1e-5, 3e-5], "seed": range(3)}`.
        variants: further settings, of which each run has one in turn, over `settings`.
        fork: a checkpoint that all runs go on from, or a run folder for its newest.
        gpus_per_run: how many GPUs each run sees. By default, those that its config needs.
    """
    show_logs()
    grid = as_grid(settings or {})
    runs = combinations(grid, [as_grid(variant) for variant in variants])
    fixed = fixed_settings(grid) | ({} if out is None else {"out": os.fspath(out)})
    source = None if fork is None else Path(os.path.abspath(Path(fork).expanduser()))
    base = load_config(_config_of(source) if source and config is None else config, [fixed])
    if "out" not in base.model_fields_set or (source and config is None and "out" not in fixed):
        raise InputError("A sweep needs a folder, from which the same command goes on after a stop. Set out.")
    for own in runs:  # A mistyped key or value need not wait for torch.
        if not load_config(base, [own]).model.path:
            raise InputError("model.path is not set. Name a config file first, or set it.")
    if gpus_per_run is not None:
        positive("--gpus-per-run", gpus_per_run)

    logger.info("Checking the config and data of each run.")
    request = Request(base.replace({"resume": False}), fixed, runs, source, gpus_per_run)
    root, record, jobs, gpus = call_in_child(partial(plan, request))
    with locked(root):
        record.write(root)
        left = [job for job in jobs if not (root / job.name / FINISHED).exists()]
        logger.info("The sweep has %d runs, of which %d are left to do.", len(jobs), len(left))
        try:
            failures = run_jobs(left, gpus)
        except (KeyboardInterrupt, SystemExit):
            logger.info("The sweep has stopped. The same command goes on with it.")
            raise
    for name, cause in failures.items():
        logger.error("%s failed, and its log is %s: %s", name, root / name / LOG, cause)
    finished = [root / name for name in record.runs if (root / name / FINISHED).exists()]
    return SweepResult(root, finished, {root / name: cause for name, cause in failures.items()})


def _config_of(source: Path) -> Path:
    """The config file of a run, given its folder or one of its checkpoints."""
    run = source.parents[1] if source.parent.name == "checkpoints" else source
    if not (run / "config.yaml").is_file():
        raise InputError(f"{source} is neither a run folder nor one of its checkpoints. Check the path.")
    return run / "config.yaml"
