"""What the learner does when memory runs out, gradients are not finite, or the sampler has drifted away."""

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
        self._cfg, self._models = cfg, models
        self.gap = GapWatch(cfg)
        self._memory_retries = 0
        self._nonfinite_in_a_row = {"policy": 0, "critic": 0}

    def within_memory(self, batch: Mapping[str, Tensor], attempt: Callable[[], _T]) -> _T:
        """Tries again with half the token budget, which then stays, until every row has a pass of its own.

        If that fails too and the config leaves it open, it starts over with activation checkpointing.
        """
        settings, given = self._cfg.train, self._cfg.train.tokens_per_microbatch
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self._cfg.distributed.learners > 1:  # Ranks lose their step.
                    raise
                budget = settings.tokens_per_microbatch or self._models.sizes.tokens_per_microbatch
                budget = min(budget, batch["tokens"].numel())
                least = int(batch["start"].min())
                if self._cfg.model.fast_path:  # Beside a held prompt, replies share a pass until one fills the budget.
                    least = min(least, int(batch["action_mask"].sum(1).min()))
                can_halve = budget > max(least, 1)
                if not can_halve:
                    settings.tokens_per_microbatch = given
                    if settings.activation_checkpointing is not None or self._models.sizes.activation_checkpointing:
                        raise
            # Only out here are the failed pass's tensors free of its traceback.
            gc.collect()
            torch.cuda.empty_cache()
            self._memory_retries += 1
            if can_halve:
                settings.tokens_per_microbatch = budget // 2
                logger.warning("Out of memory. Trying again with train.tokens_per_microbatch=%d.", budget // 2)
            else:
                self._models.resize(replace(self._models.sizes, activation_checkpointing=True))
                logger.warning("Out of memory. Trying again with activation checkpointing.")

    def metrics(self) -> dict[str, int]:
        return {"memory_retries": self._memory_retries} if self._memory_retries else {}

    def check_finite(self, metrics: Mapping[str, Any], batch: Mapping[str, Tensor], gradient: GradientPass) -> None:
        for who, name in (("policy", "grad_norm"), ("critic", "critic/grad_norm")):
            streak = 0 if math.isfinite(metrics.get(name, 0)) else self._nonfinite_in_a_row[who] + 1
            self._nonfinite_in_a_row[who] = streak
            if streak >= self._cfg.train.max_nonfinite_steps:
                raise FloatingPointError(
                    f"The {who}'s gradient was not finite in {streak} updates in a row, none of which was made. "
                    + _cause(who, metrics, batch, gradient)
                )

    def state_dict(self) -> dict[str, Any]:
        return {
            "memory_retries": self._memory_retries,
            "nonfinite_in_a_row": dict(self._nonfinite_in_a_row),
            "gap": self.gap.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._memory_retries, self._nonfinite_in_a_row = state["memory_retries"], dict(state["nonfinite_in_a_row"])
        self.gap.load_state_dict(state.get("gap", {"streak": 0}))


def _cause(who: str, metrics: Mapping[str, Any], batch: Mapping[str, Tensor], gradient: GradientPass) -> str:
    # In the others, NaN stands for a value that a row does not have.
    needed = ("advantages", "returns", "values", "ref_logprob", "teacher_logprobs")
    for name, values in batch.items():
        if values.is_floating_point() and (values.isinf().any() or (name in needed and values.isnan().any())):
            return f"The batch's `{name}` is not finite. Check the rewards, and whatever computes that field."
    if who == "critic":
        return "Its inputs are finite. Lower critic.lr, or scale the rewards down."
    if not gradient.logprob.isfinite().all():
        return "The model's log-probs are not finite. Lower train.lr, or on a GPU set model.autocast=false."
    if not math.isfinite(metrics["total_loss"]):
        return f"The loss is {metrics['total_loss']} on finite inputs. Look in it for a division by 0 or an overflow."
    if not gradient.slopes.isfinite().all():
        return "The loss is finite, but its slope is not. Look in it for a sqrt or log at 0, also behind a mask."
    return "The loss and its slope are finite, so the backward pass overflows. Scale the loss or the rewards down."
