"""Finds forward hooks, which a path that goes around a module's call would skip. torch has no public way to."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


def has_global_forward_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)  # noqa: SLF001


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The hooks that run before or after this module's own forward, by their ids."""
    return {**module._forward_hooks, **module._forward_pre_hooks}  # noqa: SLF001
