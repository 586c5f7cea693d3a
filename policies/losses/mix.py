"""PPO on the model's own rows, mixed with a supervised loss on an expert's."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.errors import fraction
from ding_llm.policies.masked import metric

from .base import POLICY_LOSS_FN, BuiltinLoss, LossOutput
from .ppo import PPOPolicyLossFn
from .sft import SFTLossFn, SFTPhiLossFn


def mu_schedule_function(
    global_step: int, mu_warmup_steps: int, mu_decay_steps: int, mu_peak: float, mu_valley: float
) -> float:
    """Rises in a line to the peak, then falls along a cosine to the valley."""
    if global_step < mu_warmup_steps:
        return mu_peak * global_step / mu_warmup_steps
    if global_step >= mu_warmup_steps + mu_decay_steps:
        return mu_valley
    progress = (global_step - mu_warmup_steps) / mu_decay_steps
    return mu_valley + (mu_peak - mu_valley) * (1 + math.cos(math.pi * progress)) / 2


class _BatchSizes(NamedTuple):
    """How a trainer other than `LLMPolicy` cuts its batches."""

    minibatch: int
    microbatch_per_gpu: int
    gpus: int
    usual_rows: int
    expert_rows: int


class _Mixture(BuiltinLoss):
    """One loss on the model's own rows, and another on the expert's."""

    def __init__(
        self,
        backend: str,
        loss_agg_mode: str,
        usual: BuiltinLoss,
        expert: BuiltinLoss,
        dynamic: bool | None,
        sizes: _BatchSizes,
    ) -> None:
        super().__init__(backend, loss_agg_mode)
        if min(sizes) < 1:
            raise ValueError("Batch sizes and ngpus_trainer must be at least 1.")
        self.parts = {"usual": usual, "expert": expert}
        self._dynamic = dynamic
        self._sizes = sizes
        self._whole_batches = False

    def attach(self, normalizer: float) -> None:
        super().attach(normalizer)
        for part in self.parts.values():
            part.attach(self.normalizer or normalizer)
        self._whole_batches = True

    def for_parts_of(self, batch: Mapping[str, Tensor]) -> Self:
        loss = super().for_parts_of(batch)
        is_expert = batch["expert_mask"].bool()
        loss.parts = {
            name: self.parts[name].for_parts_of({"action_mask": batch["action_mask"][rows]})
            for name, rows in (("usual", ~is_expert), ("expert", is_expert))
        }
        return loss

    def _mixed(self, mu: float, expert_mask: Tensor, **inputs: Tensor) -> LossOutput:
        loss = inputs["logprob"][:0].sum()  # Zero, but part of the graph.
        metrics: dict[str, float] = {}
        for name, rows, share in (("usual", ~expert_mask.bool(), 1 - mu), ("expert", expert_mask.bool(), mu)):
            if count := int(rows.sum()):
                part, part_metrics = self.parts[name](**{key: values[rows] for key, values in inputs.items()})
                scale = self._scale(name, count, len(rows))
                loss = loss + share * scale * part
                metrics |= {f"{name}/{key}": scale * value for key, value in part_metrics.items()}
        return loss, metrics | {"loss": metric(loss)}

    def _scale(self, name: str, rows: int, batch_rows: int) -> float:
        """The factor that makes up for a trainer that averages over its micro-batches. `LLMPolicy` needs none."""
        if self._whole_batches:
            return 1.0
        sizes = self._sizes
        if self._dynamic:
            passes = sizes.minibatch // sizes.gpus / batch_rows
        else:
            passes = sizes.minibatch // sizes.microbatch_per_gpu
        total_rows = sizes.usual_rows if name == "usual" else sizes.expert_rows
        return rows * passes / max(total_rows // sizes.gpus, 1)


@POLICY_LOSS_FN.register_module("mix")
class MIXPolicyLossFn(_Mixture):
    """(1 - mu) PPO + mu SFT, each over its own rows. The batch sizes count only outside an `LLMPolicy`."""

    def __init__(
        self,
        backend: str = "verl",
        mu: float = 0.1,
        clip_range: float | None = 0.2,
        clip_range_low: float | None = None,
        clip_range_high: float | None = None,
        use_dynamic_bsz: bool | None = None,
        ppo_mini_batch_size: int = 1,
        ppo_micro_batch_size_per_gpu: int = 1,
        ngpus_trainer: int = 1,
        train_batch_size_usual: int = 1,
        train_batch_size_expert: int = 1,
        loss_agg_mode: str = "token-mean",
        sft_loss_agg_mode: str | None = None,
        grpo_loss_agg_mode: str | None = None,
    ) -> None:
        bounds = clip_range, clip_range_low, clip_range_high
        usual = PPOPolicyLossFn(backend, *bounds, loss_agg_mode=grpo_loss_agg_mode or loss_agg_mode)
        expert = SFTLossFn(backend, sft_loss_agg_mode or loss_agg_mode)
        sizes = _BatchSizes(
            ppo_mini_batch_size,
            ppo_micro_batch_size_per_gpu,
            ngpus_trainer,
            train_batch_size_usual,
            train_batch_size_expert,
        )
        super().__init__(backend, loss_agg_mode, usual, expert, use_dynamic_bsz, sizes)
        self.mu = fraction("mu", mu)

    def __call__(
        self,
        logprob: Tensor,
        old_logprob: Tensor,
        action_mask: Tensor,
        advantages: Tensor,
        expert_mask: Tensor,
        **kwargs: Any,
    ) -> LossOutput:
        return self._mixed(
            self.mu,
            expert_mask,
            logprob=logprob,
            old_logprob=old_logprob,
            action_mask=action_mask,
            advantages=advantages,
        )

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        return {"mu": 0.1, "clip_range": 0.2, "loss_agg_mode": "token-mean"}


@POLICY_LOSS_FN.register_module("mix_chord")
class MIXCHORDPolicyLossFn(_Mixture):
    """MIX with mu on a schedule, and with `phi_function` as the weight of each expert token."""

    def __init__(
        self,
        backend: str = "verl",
        mu_warmup_steps: int = 0,
        mu_decay_steps: int = 0,
        mu_peak: float = 0.1,
        mu_valley: float = 0.1,
        enable_phi_function: bool = True,
        clip_range: float | None = 0.2,
        clip_range_low: float | None = None,
        clip_range_high: float | None = None,
        use_dynamic_bsz: bool | None = None,
        ppo_mini_batch_size: int = 1,
        ppo_micro_batch_size_per_gpu: int = 1,
        ngpus_trainer: int = 1,
        train_batch_size_usual: int = 1,
        train_batch_size_expert: int = 1,
        loss_agg_mode: str = "token-mean",
        sft_loss_agg_mode: str | None = None,
        grpo_loss_agg_mode: str | None = None,
    ) -> None:
        bounds = clip_range, clip_range_low, clip_range_high
        usual = PPOPolicyLossFn(backend, *bounds, loss_agg_mode=grpo_loss_agg_mode or loss_agg_mode)
        expert_class = SFTPhiLossFn if enable_phi_function else SFTLossFn
        expert = expert_class(backend, sft_loss_agg_mode or loss_agg_mode)
        sizes = _BatchSizes(
            ppo_mini_batch_size,
            ppo_micro_batch_size_per_gpu,
            ngpus_trainer,
            train_batch_size_usual,
            train_batch_size_expert,
        )
        super().__init__(backend, loss_agg_mode, usual, expert, use_dynamic_bsz, sizes)
        if min(mu_warmup_steps, mu_decay_steps) < 0:
            raise ValueError("mu_warmup_steps and mu_decay_steps cannot be negative.")
        if mu_peak != mu_valley and not mu_warmup_steps + mu_decay_steps:
            logger.warning("mu is always mu_valley=%g: mu_peak needs mu_warmup_steps or mu_decay_steps.", mu_valley)
        self.mu_warmup_steps = mu_warmup_steps
        self.mu_decay_steps = mu_decay_steps
        self.mu_peak = fraction("mu_peak", mu_peak)
        self.mu_valley = fraction("mu_valley", mu_valley)

    def __call__(
        self,
        logprob: Tensor,
        old_logprob: Tensor,
        action_mask: Tensor,
        advantages: Tensor,
        expert_mask: Tensor,
        step: Tensor,
        **kwargs: Any,
    ) -> LossOutput:
        steps = step.unique().tolist() or [0]
        if len(steps) > 1:
            raise ValueError(f"All rows of a batch must have the same step, not {steps}.")
        mu = mu_schedule_function(steps[0], self.mu_warmup_steps, self.mu_decay_steps, self.mu_peak, self.mu_valley)
        loss, metrics = self._mixed(
            mu, expert_mask, logprob=logprob, old_logprob=old_logprob, action_mask=action_mask, advantages=advantages
        )
        return loss, metrics | {"mu": mu}

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        schedule = {"mu_warmup_steps": 0, "mu_decay_steps": 0, "mu_peak": 0.1, "mu_valley": 0.1}
        return schedule | {"clip_range": 0.2, "enable_phi_function": True, "loss_agg_mode": "token-mean"}
