"""Host data onto a device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Unlike `torch.as_tensor(device=...)`, this does not wait for the work that a GPU has queued."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
