"""The loop: a task runs middleware over a context. Nothing here knows of language models."""

from typing import Any

from . import di_engine
from .context import Context, OfflineRLContext, OnlineRLContext
from .event_loop import EventLoop
from .middleware import Middleware
from .router import Parallel, Role
from .runner import Task, VoidMiddleware, task

__all__ = [
    "Context",
    "EventLoop",
    "Middleware",
    "OfflineRLContext",
    "OnlineRLContext",
    "Parallel",
    "Role",
    "Task",
    "VoidMiddleware",
    "task",
]

di_engine.add_module_paths(__name__)


def __getattr__(name: str) -> Any:
    if name != "ding_init":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return di_engine.step_named(name)
