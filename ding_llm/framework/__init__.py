"""The loop: a task runs middleware over a context. Nothing here knows of language models."""

from .context import Context, OfflineRLContext, OnlineRLContext
from .middleware import Middleware
from .router import Parallel, Role
from .runner import Task, VoidMiddleware, task

__all__ = [
    "Context",
    "Middleware",
    "OfflineRLContext",
    "OnlineRLContext",
    "Parallel",
    "Role",
    "Task",
    "VoidMiddleware",
    "task",
]
