"""Writes run folders and checkpoints, and reads checkpoints back."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .codec import ShardedTensor, gathered
    from .state import load_state, save_state

__all__ = ["ShardedTensor", "gathered", "load_state", "save_state"]


def __getattr__(name: str) -> Any:
    """Imports torch only when one of these is asked for, as the command opens a run folder before it needs torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import codec, state

    return getattr(codec if name in ("ShardedTensor", "gathered") else state, name)
