"""The entropy bonus, which is subtracted from the loss."""

from typing import Any

from torch import Tensor

from ding_llm._core.plugins import Registry

from .masked import BatchSize, aggregate_loss, metric

__all__ = ["ENTROPY_LOSS_FN", "DefaultEntropyLossFn", "DummyEntropyLossFn", "MixEntropyLossFn"]

ENTROPY_LOSS_FN = Registry("entropy bonus")


@ENTROPY_LOSS_FN.register_module("default")
class DefaultEntropyLossFn:
    """`entropy_coef` times the aggregated entropy."""

    def __init__(self, entropy_coef: float = 0.0) -> None:
        self.entropy_coef = entropy_coef

    def __call__(
        self,
        entropy: Tensor,
        action_mask: Tensor,
        loss_agg_mode: str = "token-mean",
        expert_mask: Tensor | None = None,
        normalizer: float | None = None,
        whole: BatchSize | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        rows = self._rows(expert_mask)
        total = aggregate_loss(entropy[rows], action_mask[rows], loss_agg_mode, normalizer, whole)
        return self.entropy_coef * total, {"entropy_loss": metric(total)}

    def size_of(self, action_mask: Tensor, expert_mask: Tensor | None) -> BatchSize:
        """The size of the rows that count, which is `whole` in a call on a part of this batch."""
        return BatchSize.of(action_mask[self._rows(expert_mask)])

    def _rows(self, expert_mask: Tensor | None) -> Tensor | slice:
        return slice(None)

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {"entropy_coef": 0.0}


@ENTROPY_LOSS_FN.register_module("mix")
class MixEntropyLossFn(DefaultEntropyLossFn):
    """Leaves the expert's rows out."""

    def _rows(self, expert_mask: Tensor | None) -> Tensor | slice:
        return slice(None) if expert_mask is None else ~expert_mask.bool()


@ENTROPY_LOSS_FN.register_module("none")
class DummyEntropyLossFn(DefaultEntropyLossFn):
    """No bonus."""

    def __call__(self, entropy: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, float]]:
        return entropy.new_zeros(()), {}
