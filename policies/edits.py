"""Finds what a script has changed through `policy.model`, for the samplers that have weights of their own."""

from typing import Any

import torch
from torch import Tensor

from ding_llm.errors import InputError

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROWS_PER_SUM = 8192


class Edits:
    """Watches a model from when it is handed out. Each look reads the weights once."""

    def __init__(self, module: Any, is_untrained: bool) -> None:
        self.module = module
        self._trained = _checksums(self._weights(trained=True))
        self._published = _checksums(self._weights(trained=False)) | (self._trained if is_untrained else {})
        """The weights that are known to be those of `model.path`."""

    def trained_have_changed(self) -> bool:
        """Whether they have since the last call."""
        before, self._trained = self._trained, _checksums(self._weights(trained=True))
        return before != self._trained

    def check_frozen(self) -> None:
        """Refuse a change to the weights that are never sent."""
        for name, checksum in _checksums(self._weights(trained=False)).items():
            if checksum != self._published.get(name):
                raise InputError(
                    f"{name} does not train, and has been changed or frozen through policy.model. vLLM and collectors "
                    "read such weights from model.path. Undo that, or save the changed model and start from it."
                )

    def _weights(self, trained: bool) -> dict[str, Tensor]:
        state = self.module.state_dict(keep_vars=True)
        return {name: weight for name, weight in state.items() if weight.requires_grad == trained and weight.numel()}


def _checksums(weights: dict[str, Tensor]) -> dict[str, int]:
    """Sums of the bits, weighted by row. A tensor's version counter would miss an edit through `.data`."""
    checksums = {}
    for name, weight in weights.items():
        rows = weight.detach().reshape(-1, weight.shape[-1] if weight.ndim > 1 else 1)
        sums = torch.cat([part.sum(1) for part in rows.view(_BITS[weight.element_size()]).split(_ROWS_PER_SUM)])
        checksums[name] = int((sums * torch.arange(1, len(sums) + 1, device=sums.device)).sum())
    return checksums
