"""What the learner minimises: the policy loss, less the entropy bonus, plus the KL loss."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.policies.entropy import MixEntropyLossFn
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses.base import LossOutput, PolicyLossFn, call_loss, named_inputs
from ding_llm.policies.masked import masked_mean, metric
from ding_llm.policies.presets import corrects_importance, normalizer


class Objective:
    def __init__(self, cfg: Config, loss: Callable[..., Any]) -> None:
        if isinstance(loss, type) or not callable(loss):
            raise InputError(f"A loss is a function, or an instance of a PolicyLossFn, not {loss!r}.")
        if isinstance(loss, PolicyLossFn):
            loss.attach(normalizer(cfg))
        self.loss = loss
        self.name = name_of(loss)
        self.is_builtin = type(loss).__module__.startswith("ding_llm.")
        """Whether its metrics can go unread. A user's loss may wrap one of ours and act on them."""
        self.couples_rows = bool(getattr(loss, "couples_rows", False))
        self.rows_per_unit: int = getattr(loss, "rows_per_unit", 1)
        self._normalizer = getattr(loss, "normalizer", None) or normalizer(cfg)

        settings = cfg.algorithm
        kl_fn = KL_FN.build(settings.kl_estimator, {"kl_coef": settings.kl_coef})
        self._kl_fn = kl_fn if settings.kl_coef and settings.kl_estimator != "none" else None
        self._entropy_fn = MixEntropyLossFn(settings.entropy_coef) if settings.entropy_coef else None

        self._parameters = named_inputs(loss)
        self.inputs = set(self._parameters)
        """The fields of a batch that it reads, if they are there."""
        if self._kl_fn is not None:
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

    def __call__(self, batch: Mapping[str, Tensor], measured: Tensor) -> LossOutput:
        """`batch` has one row for each episode. Outside `measured`, its `logprob` and `entropy` are placeholders."""
        batch, importance_metrics = self._apply_importance_weights(batch, measured)
        loss, metrics = call_loss(self.loss, self._parameters, batch)
        metrics |= importance_metrics
        mask = batch["action_mask"]
        mode = getattr(self.loss, "loss_agg_mode", "token-mean")
        if self._entropy_fn is not None:
            bonus, entropy_metrics = self._entropy_fn(
                batch["entropy"], mask, mode, batch.get("expert_mask"), self._normalizer
            )
            loss = loss - bonus
            metrics |= entropy_metrics
        if self._kl_fn is not None:
            kl_loss, kl_metrics = self._kl_fn.calculate_kl_loss(
                batch["logprob"], batch["ref_logprob"], mask, mode, batch["old_logprob"], self._normalizer
            )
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
            "importance/mean": metric(masked_mean(weights, mask)),
            "importance/capped": metric(masked_mean(ratio > self._importance_cap, mask)),
        }
        return {**batch, "advantages": batch["advantages"] * weights}, metrics
