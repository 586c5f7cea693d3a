"""Reads the numbers of one step from the context."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from statistics import fmean
from typing import Any

from ding_llm.framework import Context

# Over several updates in one step, these add up or stand as they last were. All else is averaged.
_SUMMED = {"skipped_rows", "microbatches", "trained_tokens"}
_LATEST = {"memory_retries", "nonfinite_steps", "critic/nonfinite_steps"}


def as_list(output: Any) -> list[Mapping[str, Any]]:
    """A policy's output as one dict per update."""
    if output is None:
        return []
    if isinstance(output, Mapping):
        return [output]
    return [update for item in output for update in as_list(item)]


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) in ((), (1,))


def to_number(value: Any) -> float:
    number: float = value.item() if hasattr(value, "item") else value
    return number


def step_metrics(ctx: Context) -> dict[str, Any]:
    """`ctx.info_for_logging`, and the scalars of `ctx.train_output` with `total_loss` as `loss`."""
    series = defaultdict(list)
    for update in as_list(ctx.train_output):
        for name, value in update.items():
            if is_number(value):
                series[name].append(to_number(value))
    trained = {name: _combined(name, values) for name, values in series.items()}
    if "total_loss" in trained:
        trained["loss"] = trained.pop("total_loss")
    return {**ctx.info_for_logging, **trained}


def _combined(name: str, values: list[float]) -> float:
    if name in _SUMMED:
        return sum(values)
    if name in _LATEST or len(values) == 1:
        return values[-1]
    return fmean(values)
