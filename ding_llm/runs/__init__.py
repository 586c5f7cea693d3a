"""Reads run folders, without importing torch."""

from .run import Run, find_runs

__all__ = ["Run", "find_runs"]
