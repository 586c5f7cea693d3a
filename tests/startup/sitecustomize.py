"""Runs at the start of every Python process that the tests start, as conftest.py puts this folder on their path."""

import sys

# Where scikit-learn is installed, transformers imports it for assisted generation: a quarter of a process's start.
sys.modules["sklearn"] = None
