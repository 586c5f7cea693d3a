"""Estimators of the KL divergence from the policy to a reference."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import isfinite
from typing import Any

from torch import Tensor

from ding_llm._core.plugins import Registry

from .masked import MAX_EXPONENT, BatchSize, aggregate_loss, metric, select

__all__ = ["KL_FN", "AbsFn", "CorrectedK3Fn", "DummyKLFn", "K1Fn", "K2Fn", "K3Fn", "KLFn", "LowVarKLFn"]

KL_FN = Registry("KL estimator")


class KLFn(ABC):
    """A KL estimator, used as a loss or as a penalty on the reward.

    With `adaptive`, each use as a reward penalty moves `kl_coef` so as to hold the KL at `target_kl`.
    """

    def __init__(
        self,
        adaptive: bool = False,
        kl_coef: float = 0.001,
        target_kl: float | None = None,
        horizon: float | None = None,
    ) -> None:
        if adaptive and not (target_kl and target_kl > 0 and horizon and horizon > 0):
            raise ValueError("An adaptive KL coefficient needs target_kl and horizon, both above 0.")
        self.adaptive = adaptive
        self.kl_coef = kl_coef
        self.target_kl = target_kl
        self.horizon = horizon

    @abstractmethod
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        """The estimate at each token."""

    def calculate_kl_loss(
        self,
        logprob: Tensor,
        ref_logprob: Tensor,
        response_mask: Tensor,
        loss_agg_mode: str = "token-mean",
        old_logprob: Tensor | None = None,
        normalizer: float | None = None,
        whole: BatchSize | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        old = None if old_logprob is None else select(old_logprob, response_mask)
        kl = self.calculate_kl(select(logprob, response_mask), select(ref_logprob, response_mask), old)
        loss = aggregate_loss(kl, response_mask, loss_agg_mode, normalizer, whole)
        return self.kl_coef * loss, {"kl_loss": metric(loss), "kl_coef": self.kl_coef}

    def apply_kl_penalty_to_reward(self, batch: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Add `token_level_rewards`: `token_level_scores`, less the KL of `old_logprob` to `ref_logprob`."""
        mask = batch["action_mask"]
        kl = self.calculate_kl(select(batch["old_logprob"], mask), select(batch["ref_logprob"], mask))
        rewards = batch["token_level_scores"] - self.kl_coef * select(kl, mask)
        metrics = {"kl": aggregate_loss(kl, mask, "seq-mean-token-mean").item(), "kl_coef": self.kl_coef}
        self.update_kl_coef(metrics["kl"], len(mask))
        return {**batch, "token_level_rewards": rewards}, metrics

    def update_kl_coef(self, current_kl: float, batch_size: int) -> None:
        if self.adaptive and self.target_kl and self.horizon and isfinite(current_kl):
            error = min(max(float(current_kl) / self.target_kl - 1, -0.2), 0.2)
            # A batch far beyond the horizon would turn the penalty into a bonus.
            self.kl_coef *= max(1 + error * batch_size / self.horizon, 0.1)

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {"adaptive": False, "kl_coef": 0.001}


@KL_FN.register_module("none")
class DummyKLFn(KLFn):
    """No KL at all."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return logprob * 0

    def calculate_kl_loss(self, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, float]]:
        return super().calculate_kl_loss(*args, **kwargs)[0], {}

    def apply_kl_penalty_to_reward(self, batch: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, float]]:
        return {**batch, "token_level_rewards": batch["token_level_scores"]}, {}


@KL_FN.register_module("k1")
class K1Fn(KLFn):
    """log p - log q, where p is the policy and q the reference."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return logprob - ref_logprob


@KL_FN.register_module("k2")
class K2Fn(KLFn):
    """(log p - log q)^2 / 2."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return (logprob - ref_logprob).square() / 2


@KL_FN.register_module("k3")
class K3Fn(KLFn):
    """r - 1 - log r, where r = q / p."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        # The exponent is bounded, not the result: a bound on infinity would leave a NaN gradient.
        log_ratio = (ref_logprob - logprob).clamp(max=MAX_EXPONENT)
        return log_ratio.expm1() - log_ratio


@KL_FN.register_module("low_var_kl")
class LowVarKLFn(KLFn):
    """k3, clipped at 10."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        log_ratio = (ref_logprob - logprob).clamp(-MAX_EXPONENT, MAX_EXPONENT)
        return (log_ratio.expm1() - log_ratio).clamp(max=10)


@KL_FN.register_module("abs")
class AbsFn(KLFn):
    """|log p - log q|."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return (logprob - ref_logprob).abs()


@KL_FN.register_module("corrected_k3")
class CorrectedK3Fn(K3Fn):
    """k3, weighted by the ratio to the old policy, which is capped at 2."""

    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        kl = super().calculate_kl(logprob, ref_logprob)
        if old_logprob is None:
            return kl
        return (logprob - old_logprob).clamp(-MAX_EXPONENT, MAX_EXPONENT).exp().clamp(max=2) * kl
