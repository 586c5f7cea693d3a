"""Imports transformers in less time and memory."""

import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from .cpu.heap import gc_paused

_METRICS = "sklearn.metrics"


class _LateMetrics(ModuleType):
    """DI-toolkit installs scikit-learn, so transformers imports it, for one function that assisted decoding calls."""

    def roc_curve(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("roc_curve")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.step_aside()
        return getattr(import_module(_METRICS), name)

    def step_aside(self) -> None:
        if sys.modules.get(_METRICS) is self:
            del sys.modules[_METRICS]


@cache
def import_transformers() -> None:
    with gc_paused():
        import_module("transformers")
        _import_assisted_decoding()
        for name in ("modeling_utils", "models.auto.modeling_auto", "models.auto.tokenization_auto"):
            import_module(f"transformers.{name}")


def _import_assisted_decoding() -> None:
    stand_in = _LateMetrics(_METRICS)
    sys.modules.setdefault(_METRICS, stand_in)
    try:
        with suppress(ModuleNotFoundError):  # A later release may move it.
            import_module("transformers.generation.candidate_generator")
    finally:
        stand_in.step_aside()
