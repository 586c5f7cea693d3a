"""Priority functions, for replay."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ding_llm._core.plugins import Registry, constructor_defaults
from ding_llm.data import Experience

PRIORITY_FUNC = Registry("priority function")


class PriorityFunction(ABC):
    @abstractmethod
    def __call__(self, item: Sequence[Experience]) -> tuple[float, bool]:
        """A group's priority, of which the highest goes first, and whether to queue it at all."""

    @classmethod
    def default_config(cls) -> dict[str, Any]:
        return constructor_defaults(cls, without="seed")

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return cls.default_config()


@PRIORITY_FUNC.register_module("linear_decay")
class LinearDecayPriority(PriorityFunction):
    """The policy version that sampled the group, less `decay` for each use."""

    def __init__(self, decay: float = 2.0) -> None:
        self.decay = decay

    def __call__(self, item: Sequence[Experience]) -> tuple[float, bool]:
        return float(item[0].model_version - self.decay * item[0].info.get("use_count", 0)), True


@PRIORITY_FUNC.register_module("decay_limit_randomization")
class LinearDecayUseCountControlPriority(LinearDecayPriority):
    """Linear decay plus Gaussian noise, for at most `use_count_limit` uses; 0 is no limit."""

    def __init__(self, decay: float = 2.0, use_count_limit: int = 3, sigma: float = 0.0, seed: int = 0) -> None:
        super().__init__(decay)
        self.use_count_limit = use_count_limit
        self.sigma = sigma
        self._rng = np.random.default_rng(seed)

    def __call__(self, item: Sequence[Experience]) -> tuple[float, bool]:
        priority, _ = super().__call__(item)
        noise = self.sigma * self._rng.standard_normal()
        has_uses_left = self.use_count_limit <= 0 or item[0].info.get("use_count", 0) < self.use_count_limit
        return priority + noise, has_uses_left

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
