"""What the learner minimises: the policy loss, less the entropy bonus, plus the KL loss."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.policies.entropy import MixEntropyLossFn
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses.base import BuiltinLoss, LossOutput, PolicyLossFn, call_loss, named_inputs
from ding_llm.policies.masked import BatchSize, mean_metric
from ding_llm.policies.presets import corrects_importance, normalizer


class Objective:
    def __init__(self, cfg: Config, loss: Callable[..., Any]) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise InputError(f"A loss is a function, or an instance of a PolicyLossFn, not {loss!r}.")
        if isinstance(loss, PolicyLossFn):
            loss.attach(normalizer(cfg))
        self.loss = loss
        self.name = name_of(loss)
        self.couples_rows = bool(getattr(loss, "couples_rows", False)) or _has_state(loss)
        """Whether it is called only once for each update, with the true values of all rows."""
        self.rows_per_unit: int = getattr(loss, "rows_per_unit", 1)
        self._normalizer = getattr(loss, "normalizer", None) or normalizer(cfg)

        settings = cfg.algorithm
        kl_fn = KL_FN.build(settings.kl_estimator, {"kl_coef": settings.kl_coef})
        has_kl = bool(settings.kl_coef) and settings.kl_estimator != "none"
        self.kl_loss = kl_fn.calculate_kl_loss if has_kl else None
        self._entropy_fn = MixEntropyLossFn(settings.entropy_coef) if settings.entropy_coef else None
        self.entropy_size: BatchSize | None = None
        self.is_builtin = _is_ours(loss) and (not has_kl or _is_ours(kl_fn))
        """Whether it has no code of the user's, not even a subclass. It can then take parts, and skip its metrics."""

        self._parameters = named_inputs(loss)
        self.inputs = set(self._parameters)
        """The fields of a batch that it reads, if they are there."""
        if has_kl:
            self.inputs |= {"ref_logprob", "old_logprob"}
        self.required = {name for name, parameter in self._parameters.items() if parameter.default is parameter.empty}

        # A loss that reads the sampler's log-probs makes its own correction.
        corrects_itself = "sampler_logprob" in self._parameters and not corrects_importance(cfg)
        self.uses_importance_weights = (
            settings.importance_correction is not False and "advantages" in self._parameters and not corrects_itself
        )
        """Whether it multiplies advantages by importance weights, from the sampler to `old_logprob`."""
        self.corrects_staleness = self.uses_importance_weights and corrects_importance(cfg)
        """Whether it weighs stale tokens too, so that `old_logprob` is the learner's and not the sampler's."""
        self._importance_cap = settings.importance_cap

    def for_parts_of(self, batch: Mapping[str, Tensor]) -> Self:
        """A copy that takes some units of this batch, and gives their part of the batch's loss. Not its metrics."""
        assert isinstance(self.loss, BuiltinLoss)
        mask = batch["action_mask"]
        objective = copy(self)
        objective.loss = self.loss.for_parts_of(batch)
        if self.kl_loss is not None:
            objective.kl_loss = partial(self.kl_loss, whole=BatchSize.of(mask))
        if self._entropy_fn is not None:
            objective.entropy_size = self._entropy_fn.size_of(mask, batch.get("expert_mask"))
        return objective

    def __call__(self, batch: Mapping[str, Tensor], logprob: Tensor, entropy: Tensor, measured: Tensor) -> LossOutput:
        """All have one row for each episode. Outside `measured`, `logprob` and `entropy` are placeholders."""
        old_logprob = batch.get("old_logprob", logprob.detach())
        # A row that no sampler scored counts as on-policy.
        old_logprob = torch.where(old_logprob.isnan(), logprob.detach(), old_logprob)
        batch = {**batch, "logprob": logprob, "entropy": entropy, "old_logprob": old_logprob}
        batch, importance_metrics = self._apply_importance_weights(batch, measured)
        loss, metrics = call_loss(self.loss, self._parameters, batch)
        metrics |= importance_metrics
        mask = batch["action_mask"]
        mode = getattr(self.loss, "loss_agg_mode", "token-mean")
        if self._entropy_fn is not None:
            bonus, entropy_metrics = self._entropy_fn(
                entropy, mask, mode, batch.get("expert_mask"), self._normalizer, self.entropy_size
            )
            loss = loss - bonus
            metrics |= entropy_metrics
        if self.kl_loss is not None:
            kl_loss, kl_metrics = self.kl_loss(logprob, batch["ref_logprob"], mask, mode, old_logprob, self._normalizer)
            loss = loss + kl_loss
            metrics |= kl_metrics | {"kl": kl_metrics["kl_loss"]}
        return loss, metrics

    def _apply_importance_weights(
        self, batch: Mapping[str, Tensor], mask: Tensor
    ) -> tuple[Mapping[str, Tensor], dict[str, float]]:
        """Decoupled PPO: `old_logprob` is the learner's before this batch, and a weight bridges to the sampler."""
        if not self.uses_importance_weights or not {"advantages", "sampler_logprob"} <= batch.keys():
            return batch, {}
        ratio = (batch["old_logprob"] - batch["sampler_logprob"]).nan_to_num(0).exp()
        weights = ratio.clamp(max=self._importance_cap)
        metrics = {
            "importance/mean": mean_metric(weights, mask),
            "importance/capped": mean_metric(ratio > self._importance_cap, mask),
        }
        return {**batch, "advantages": batch["advantages"] * weights}, metrics


def _has_state(loss: Callable[..., Any]) -> bool:
    """Whether a checkpoint saves something of it, which a call may change. Any module has a `state_dict`."""
    return bool(loss.state_dict()) if isinstance(loss, nn.Module) else hasattr(loss, "state_dict")


def _is_ours(instance: object) -> bool:
    return type(instance).__module__.startswith("ding_llm.")
