"""Ctrl-C, SIGTERM and SIGHUP: puts them off until the run can stop without losing work."""

from .deferral import deferred, interruptible, pending, stop_if_interrupted, uninterrupted
from .work import abortable, commit, unabortable, wait_if_rescued

__all__ = [
    "abortable",
    "commit",
    "deferred",
    "interruptible",
    "pending",
    "stop_if_interrupted",
    "unabortable",
    "uninterrupted",
    "wait_if_rescued",
]
