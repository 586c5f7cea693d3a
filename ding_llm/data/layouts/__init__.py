"""Finds the prompts, answers and replies in a dataset's rows, whichever of the usual layouts they have."""

from .examples import Sample, Turns, read_examples, read_pairs
from .problems import read_problems

__all__ = ["Sample", "Turns", "read_examples", "read_pairs", "read_problems"]
