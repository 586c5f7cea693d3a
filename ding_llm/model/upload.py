"""Host data onto a device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies values to the device. Unlike `torch.as_tensor(device=...)`, it does not wait for a GPU's queued work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
