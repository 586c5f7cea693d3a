"""What a sweep asks of its child processes. Only they import torch, so the sweep itself holds no GPU."""

from pathlib import Path
from typing import Any, NamedTuple

from ding_llm.config import Config

from .processes import Job
from .record import FINISHED, Record
from .values import Settings


class Request(NamedTuple):
    base: Config
    """The config with the `fixed` settings. Its `out` is the sweep's folder."""
    fixed: Settings
    runs: list[Settings]
    fork: Path | None
    gpus_per_run: int | None


class Plan(NamedTuple):
    root: Path
    record: Record
    jobs: list[Job]
    gpus: list[str]


def plan(request: Request) -> Plan:
    from .planning import make_plan

    return make_plan(request)


def train(cfg: Config, fork: dict[str, Any] | None) -> None:
    """Begin or continue one run, and mark it as finished."""
    from ding_llm import recipes

    from .fork import begin_fork, remove_copy

    folder = Path(cfg.out)
    if fork:
        begin_fork(fork, cfg)
    recipes.train(cfg)
    if fork:
        remove_copy(fork, folder)
    (folder / FINISHED).touch()
