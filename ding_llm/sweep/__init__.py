"""Trains each combination of some settings and seeds, in a process and a run folder of its own."""

from .running import SweepResult, sweep

__all__ = ["SweepResult", "sweep"]
