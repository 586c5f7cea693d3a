"""What the learner does when memory runs out, gradients are not finite, or the sampler's log-probs are off."""

import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import is_out_of_memory

from .gap import GapWatch
from .gradient import GradientPass
from .models import Models

_T = TypeVar("_T")


class Guards:
    def __init__(self, cfg: Config, models: Models) -> None:
        self._cfg = cfg
        self._models = models
        self.gap = GapWatch(cfg)
        self._memory_retries = 0
        self._nonfinite_in_a_row = {"policy": 0, "critic": 0}

    def retry_out_of_memory(self, batch: Mapping[str, Tensor], attempt: Callable[[], _T]) -> _T:
        """Call `attempt`, and while memory runs out, call it again with micro-batches of half the size, which stays.

        If it fails with one row per pass, and the config leaves it open, start over with activation checkpointing.
        """
        models = self._models
        initial_tokens = None
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self._cfg.distributed.learners > 1:  # Ranks lose their step.
                    raise
                if initial_tokens is None:
                    initial_tokens = models.sizes.tokens_per_microbatch
                halved = self._halved_tokens(batch)
                if halved is None:
                    models.set_microbatch_tokens(initial_tokens)
                    if self._cfg.train.activation_checkpointing is not None or models.sizes.activation_checkpointing:
                        raise
            # Only outside the `except` block are the failed pass's tensors free of its traceback.
            gc.collect()
            torch.cuda.empty_cache()
            self._memory_retries += 1
            if halved is not None:
                models.set_microbatch_tokens(halved)
                logger.warning("Out of memory. Trying again with train.tokens_per_microbatch=%d.", halved)
            else:
                models.resize(replace(models.sizes, activation_checkpointing=True))
                logger.warning("Out of memory. Trying again with activation checkpointing.")

    def metrics(self) -> dict[str, int]:
        return {"memory_retries": self._memory_retries} if self._memory_retries else {}

    def check_finite(self, metrics: Mapping[str, Any], batch: Mapping[str, Tensor], gradient: GradientPass) -> None:
        """Count the updates in a row whose gradient was not finite, and raise at `train.max_nonfinite_steps`."""
        for role, name in (("policy", "grad_norm"), ("critic", "critic/grad_norm")):
            streak = 0 if math.isfinite(metrics.get(name, 0)) else self._nonfinite_in_a_row[role] + 1
            self._nonfinite_in_a_row[role] = streak
            if streak >= self._cfg.train.max_nonfinite_steps:
                raise FloatingPointError(
                    f"The {role}'s gradient was not finite in {streak} updates in a row, none of which was made. "
                    + _why_not_finite(role, metrics, batch, gradient)
                )

    def state_dict(self) -> dict[str, Any]:
        return {
            "memory_retries": self._memory_retries,
            "nonfinite_in_a_row": dict(self._nonfinite_in_a_row),
            "gap": self.gap.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory_retries = state["memory_retries"]
        self._nonfinite_in_a_row = dict(state["nonfinite_in_a_row"])
        self.gap.load_state_dict(state.get("gap", {"streak": 0}))

    def _halved_tokens(self, batch: Mapping[str, Tensor]) -> int | None:
        """Half the size of a micro-batch, or None if every row already has a pass of its own."""
        tokens = min(self._models.sizes.tokens_per_microbatch, batch["tokens"].numel())
        smallest_pass = int(batch["start"].min())
        if self._cfg.model.fast_path:  # Beside a held prompt, replies share a pass until one fills the budget.
            smallest_pass = min(smallest_pass, int(batch["action_mask"].sum(1).min()))
        return tokens // 2 if tokens > max(smallest_pass, 1) else None


def _why_not_finite(role: str, metrics: Mapping[str, Any], batch: Mapping[str, Tensor], gradient: GradientPass) -> str:
    # In the other fields, NaN stands for a value that a row does not have.
    never_nan = ("advantages", "returns", "values", "ref_logprob", "teacher_logprobs")
    for name, values in batch.items():
        if values.is_floating_point() and (values.isinf().any() or (name in never_nan and values.isnan().any())):
            return f"The batch's `{name}` is not finite. Check the rewards, and whatever computes that field."
    if role == "critic":
        return "Its inputs are finite. Lower critic.lr, or scale the rewards down."
    if not gradient.logprob.isfinite().all():
        return "The model's log-probs are not finite. Lower train.lr, or on a GPU set model.autocast=false."
    if not math.isfinite(metrics["total_loss"]):
        return f"The loss is {metrics['total_loss']} on finite inputs. Look in it for a division by 0 or an overflow."
    if not gradient.logprob_grad.isfinite().all():
        return "The loss is finite, but its gradient is not. Look in it for a sqrt or log at 0, also behind a mask."
    return "The loss and its gradient are finite, so the backward pass overflows. Scale the loss or the rewards down."
