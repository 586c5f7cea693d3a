"""The operations of a training pass that a device may have its own version of."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from .attention import Attend
from .prefix_tree import PrefixTree
from .tree_attention import tree_attend


@dataclass(frozen=True)
class Kernels:
    """The defaults are plain torch. `start_cpu_path` and `start_gpu_path` put in their own."""

    name: Literal["torch", "cpu", "triton"] = "torch"
    tree_attend: Callable[[PrefixTree, int, torch.device], Attend] = tree_attend
    """Makes the attention for a tree's nodes from a given one on."""
    around_lookup: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext
    """Given the embedding, makes the block in which a pass with gradient looks its tokens up."""
