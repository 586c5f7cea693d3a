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
        self.loss, self.name = loss, name_of(loss)
        self._normalizer = getattr(loss, "normalizer", None) or normalizer(cfg)
        self._named = named_inputs(loss)
        settings = cfg.algorithm
        kl = KL_FN.build(settings.kl_estimator, {"kl_coef": settings.kl_coef})
        self._kl = kl if settings.kl_coef and settings.kl_estimator != "none" else None
        self._bonus = MixEntropyLossFn(settings.entropy_coef) if settings.entropy_coef else None
        self.inputs = {*self._named, *(("ref_logprob", "old_logprob") if self._kl else ())}
        """The fields of a batch that it reads, if they are there."""
        self.required = {name for name, each in self._named.items() if each.default is each.empty}
        # A loss that reads the sampler's log-probs makes its own correction.
        own = "sampler_logprob" in self._named and not corrects_importance(cfg)
        self.weighs = settings.importance_correction is not False and "advantages" in self._named and not own
        """Whether it multiplies advantages by importance weights, from the sampler to `old_logprob`."""
        self._cap = settings.importance_cap
        self.corrects = self.weighs and corrects_importance(cfg)
        """Whether it weighs stale tokens too, so that `old_logprob` is the learner's and not the sampler's."""
        self.is_builtin = type(loss).__module__.startswith("ding_llm.")
        """A user's loss may wrap one of ours and act on its metrics."""
        self.couples_rows = bool(getattr(loss, "couples_rows", False))
        self.rows_per_unit: int = getattr(loss, "rows_per_unit", 1)

    def __call__(self, batch: Mapping[str, Tensor], measured: Tensor | None = None) -> LossOutput:
        """`batch` holds the live `logprob` and `entropy` too; outside `measured`, those are stand-ins."""
        batch, weighing = self._weighed(batch, batch["action_mask"] if measured is None else measured)
        loss, metrics = call_loss(self.loss, self._named, batch)
        metrics |= weighing
        mask, mode = batch["action_mask"], getattr(self.loss, "loss_agg_mode", "token-mean")
        if self._bonus is not None:
            bonus, more = self._bonus(batch["entropy"], mask, mode, batch.get("expert_mask"), self._normalizer)
            loss, metrics = loss - bonus, metrics | more
        if self._kl is not None:
            penalty, more = self._kl.calculate_kl_loss(
                batch["logprob"], batch["ref_logprob"], mask, mode, batch["old_logprob"], self._normalizer
            )
            loss, metrics = loss + penalty, metrics | more | {"kl": more["kl_loss"]}
        return loss, metrics

    def _weighed(self, batch: Mapping[str, Tensor], mask: Tensor) -> tuple[Mapping[str, Tensor], dict[str, float]]:
        """Decoupled PPO: `old_logprob` is the learner's before this batch, and a weight bridges to the sampler."""
        if not self.weighs or not {"advantages", "sampler_logprob"} <= batch.keys():
            return batch, {}
        ratio = (batch["old_logprob"] - batch["sampler_logprob"]).nan_to_num(0).exp()
        weights = ratio.clamp(max=self._cap)
        metrics = {
            "importance/mean": masked_mean(weights, mask),
            "importance/capped": masked_mean(ratio > self._cap, mask),
        }
        return {**batch, "advantages": batch["advantages"] * weights}, {
            name: metric(each) for name, each in metrics.items()
        }
