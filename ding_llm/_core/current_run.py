"""What any part of the engine may know of the run in this process, without importing the loop."""

from dataclasses import dataclass
from typing import Any


@dataclass
class RunStatus:
    config: Any = None
    """The `Config` that `ding_init` was given."""
    folder: Any = None
    """Its `RunFolder`, once this process has claimed it."""
    resumed: bool = False
    """Whether the loop has gone on from a state that has steps behind it."""
    is_skipping: bool = False
    """True between the calls of `task.run` that a checkpoint has behind it. The policy is already the checkpoint's."""
    is_among_peers: bool = False
    """Whether this process is a collector, an evaluator, or a worker of `Parallel.runner`."""


current_run = RunStatus()
