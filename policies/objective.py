"""What the learner minimises: the policy loss, plus the KL loss."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ding_llm.config import Config
from ding_llm.errors import InputError

from .kl import KL_FN
from .losses.base import LossOutput, PolicyLossFn, named_inputs


class Objective:
    def __init__(self, cfg: Config, loss: Callable[..., Any]) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise InputError(f"A loss is a function, or an instance of a PolicyLossFn, not {loss!r}.")
        self._normalizer = getattr(loss, "normalizer", None) or cfg.rollout.max_new_tokens
        if isinstance(loss, PolicyLossFn) and loss.normalizer is None:
            # The padded width would tie the size of the loss to the longest reply.
            loss.normalizer = self._normalizer
        self.loss = loss
        self._name = getattr(loss, "__name__", type(loss).__name__)
        self._inputs = named_inputs(loss)
        kl = KL_FN.build(cfg.algorithm.kl_estimator, {"kl_coef": cfg.algorithm.kl_coef})
        self._kl = kl if cfg.algorithm.kl_coef else None
        self.needs_reference = self._kl is not None or "ref_logprob" in self._inputs
        self.couples_rows = bool(getattr(loss, "couples_rows", False))

    def check(self, available: set[str]) -> None:
        for name, parameter in self._inputs.items():
            if name not in available and parameter.default is parameter.empty:
                fix = "Use advantage_estimator before data_pusher." if name == "advantages" else "Rename the argument."
                raise InputError(
                    f"The loss {self._name} needs {name!r}, but the batch has {', '.join(sorted(available))}. {fix}"
                )

    def __call__(self, logprob: Tensor, batch: Mapping[str, Tensor]) -> LossOutput:
        result = self.loss(logprob, **{name: batch[name] for name in self._inputs if name in batch})
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not isinstance(metrics, Mapping):
            raise InputError(f"The loss {self._name} must return (scalar tensor, dict of metrics), not {result!r:.60}.")
        if logprob.requires_grad and not loss.requires_grad:
            raise InputError(f"The loss {self._name} has no gradient. Compute it from `logprob`, without detaching.")
        if self._kl is not None:
            mode = getattr(self.loss, "loss_agg_mode", "token-mean")
            penalty, kl_metrics = self._kl.calculate_kl_loss(
                logprob, batch["ref_logprob"], batch["action_mask"], mode, batch["old_logprob"], self._normalizer
            )
            loss, metrics = loss + penalty, {**metrics, **kl_metrics, "kl": kl_metrics["kl_loss"]}
        return loss.reshape(()), dict(metrics)
