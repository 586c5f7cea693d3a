"""Estimators of the KL divergence from the policy to a reference."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from ding_llm.plugins import Registry

from .masked import MAX_EXPONENT, aggregate_loss, select

__all__ = ["KL_FN", "AbsFn", "CorrectedK3Fn", "K1Fn", "K2Fn", "K3Fn", "KLFn", "LowVarKLFn"]

KL_FN = Registry("KL estimator")


class KLFn(ABC):
    def __init__(self, *, kl_coef: float = 0.001) -> None:
        self.kl_coef = kl_coef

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
    ) -> tuple[Tensor, dict[str, float]]:
        old = None if old_logprob is None else select(old_logprob, response_mask)
        kl = self.calculate_kl(select(logprob, response_mask), select(ref_logprob, response_mask), old)
        loss = aggregate_loss(kl, response_mask, loss_agg_mode, normalizer)
        return self.kl_coef * loss, {"kl_loss": loss.item(), "kl_coef": self.kl_coef}

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {"kl_coef": 0.001}


@KL_FN.register_module("k1")
class K1Fn(KLFn):
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return logprob - ref_logprob


@KL_FN.register_module("k2")
class K2Fn(KLFn):
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return (logprob - ref_logprob).square() / 2


@KL_FN.register_module("k3")
class K3Fn(KLFn):
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        # The exponent is bounded, not the result: a bound on infinity would leave a NaN gradient.
        x = (ref_logprob - logprob).clamp(max=MAX_EXPONENT)
        return x.expm1() - x


@KL_FN.register_module("low_var_kl")
class LowVarKLFn(KLFn):
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        x = (ref_logprob - logprob).clamp(-MAX_EXPONENT, MAX_EXPONENT)
        return (x.expm1() - x).clamp(max=10)


@KL_FN.register_module("abs")
class AbsFn(KLFn):
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        return (logprob - ref_logprob).abs()


@KL_FN.register_module("corrected_k3")
class CorrectedK3Fn(K3Fn):
    def calculate_kl(self, logprob: Tensor, ref_logprob: Tensor, old_logprob: Tensor | None = None) -> Tensor:
        kl = super().calculate_kl(logprob, ref_logprob)
        if old_logprob is None:
            return kl
        return (logprob - old_logprob).clamp(-MAX_EXPONENT, MAX_EXPONENT).exp().clamp(max=2) * kl
