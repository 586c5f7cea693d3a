"""Reads and compares run folders, without importing torch."""

from .comparing import compare
from .comparison import Comparison
from .run import Run, find_runs

__all__ = ["Comparison", "Run", "compare", "find_runs"]
