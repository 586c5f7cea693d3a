"""The little state of a policy that changes before, or without, a change of its weights."""

from collections.abc import Callable, Mapping
from typing import Any

from .kl import KLFn


class Counters:
    """The version, the draws and the KL penalty's coefficient. Undoing a step restores them, which loads no model."""

    def __init__(self, kl_penalty: KLFn, on_new_version: Callable[[int], None]) -> None:
        self.version = 0
        """How many batches the weights have been trained on."""
        self.draws = 0
        """How many problems the policy has numbered itself."""
        self._kl_penalty = kl_penalty
        self._on_new_version = on_new_version

    def set_version(self, version: int) -> None:
        """Set the version, and tell the engine that the weights are new."""
        self.version = version
        self._on_new_version(version)

    def state_dict(self) -> dict[str, Any]:
        return {"kl_penalty_coef": self._kl_penalty.kl_coef, "version": self.version, "draws": self.draws}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.draws = state["draws"]
        self._kl_penalty.kl_coef = state["kl_penalty_coef"]
        if state["version"] != self.version:
            self.set_version(state["version"])
