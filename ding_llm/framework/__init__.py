"""The loop: a task runs middleware over a context. Nothing here knows of language models."""

from typing import Any

from . import di_engine
from .context import Context, OfflineRLContext, OnlineRLContext, RLContext
from .event_loop import EventLoop
from .middleware import Composite, Middleware
from .registry import VoidMiddleware
from .router import Parallel, Role
from .runner import Task, task

__all__ = [
    "Composite",
    "Context",
    "EventLoop",
    "Middleware",
    "OfflineRLContext",
    "OnlineRLContext",
    "Parallel",
    "RLContext",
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
