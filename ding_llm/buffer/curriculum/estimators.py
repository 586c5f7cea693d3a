"""Beta posteriors over each problem's pass rate."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ding_llm.errors import InputError, fraction, positive

# Below this gap between the weak and the strong model, the model's place between them is noise.
_MIN_GAP = 1e-3


class BaseBetaPREstimator(ABC):
    """A Beta posterior for each of `n` problems.

    `m` is the weight of one observation, `lamb` the rate of forgetting, and `rho` the share of `m` for an inferred one.
    """

    def __init__(self, n: int, m: int = 16, lamb: float = 0.2, rho: float = 0.2) -> None:
        self.n = n
        self.m = positive("m", m)
        self.lamb = fraction("lamb", lamb)
        self.rho = fraction("rho", rho)
        self.alphas, self.betas = np.ones(n), np.ones(n)

    def set(self, alphas: Any, betas: Any) -> None:
        if np.shape(alphas) != (self.n,) or np.shape(betas) != (self.n,):
            raise InputError(
                f"The estimator has {self.n} problems, but the state has {np.size(alphas)}. Use the same data."
            )
        self.alphas, self.betas = np.array(alphas, float), np.array(betas, float)

    @abstractmethod
    def update(self, ref_indices: Sequence[int], ref_pass_rates: Sequence[float]) -> None: ...

    def predict_pr(
        self, rng: np.random.Generator | None = None, indices: Sequence[int] | None = None, do_sample: bool = False
    ) -> np.ndarray:
        """The posterior mean, or a draw from the posterior."""
        chosen = slice(None) if indices is None else np.asarray(indices, int)
        alphas, betas = self.alphas[chosen], self.betas[chosen]
        return (rng or np.random.default_rng()).beta(alphas, betas) if do_sample else alphas / (alphas + betas)

    def equivalent_count(self, indices: Sequence[int] | None = None) -> np.ndarray:
        """The number of observations that each posterior is worth."""
        counts: np.ndarray = self.alphas + self.betas
        return counts if indices is None else counts[np.asarray(indices, int)]

    def state_dict(self) -> dict[str, Any]:
        return {"alphas": self.alphas.copy(), "betas": self.betas.copy(), "rho": self.rho}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set(state["alphas"], state["betas"])
        self.rho = state["rho"]


class InterpolationBetaPREstimator(BaseBetaPREstimator):
    """Infers the pass rates that were not observed, by placing the model between a weak and a strong one.

    `features` [n, 2] are the pass rates of those two.
    """

    def __init__(
        self,
        features: Any,
        m: int = 16,
        lamb: float = 0.2,
        rho: float = 0.2,
        cap_coef_update_discount: float = 0.9,
        adaptive_rho: bool = False,
    ) -> None:
        self.features = np.asarray(features, float)
        if self.features.ndim != 2 or self.features.shape[1] != 2:
            raise InputError(f"features must be [problems, 2], not {list(self.features.shape)}.")
        super().__init__(len(self.features), m, lamb, rho)
        self.cap_coef_update_discount = fraction("cap_coef_update_discount", cap_coef_update_discount)
        self.adaptive_rho = adaptive_rho
        self.cap_coef: float | None = None
        """The model's capability, as a moving average: 0 is the weak model's, and 1 the strong one's."""

    def update(self, ref_indices: Sequence[int], ref_pass_rates: Sequence[float]) -> None:
        seen, rates = np.asarray(ref_indices, int), np.asarray(ref_pass_rates, float)
        if not len(seen):
            return
        if not ((rates >= 0) & (rates <= 1)).all():
            raise InputError(
                f"Pass rates lie between 0 and 1, unlike {rates.tolist()!s:.60}. Use a reward in that range."
            )
        weak, strong = self.features.T
        gap = strong[seen].mean() - weak[seen].mean()
        if abs(gap) >= _MIN_GAP:
            capability = (rates.mean() - weak[seen].mean()) / (gap + 1e-6)
            if self.cap_coef is not None:
                discount = self.cap_coef_update_discount
                capability = discount * self.cap_coef + (1 - discount) * capability
            self.cap_coef = float(capability)
        estimate = np.clip(weak + (self.cap_coef or 0.0) * (strong - weak), 0, 1)
        if self.adaptive_rho and np.abs(estimate[seen] - rates).mean() >= 0.25:
            self.rho /= 2
        weight = np.full(self.n, self.m * self.rho, float)
        estimate[seen] = rates
        weight[seen] = self.m
        self.alphas = (1 - self.lamb) * self.alphas + self.lamb + weight * estimate
        self.betas = (1 - self.lamb) * self.betas + self.lamb + weight * (1 - estimate)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"cap_coef": self.cap_coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.cap_coef = state["cap_coef"]
