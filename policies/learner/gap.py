"""Watches the gap between the sampler's log-probs and the learner's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ding_llm._core.log import Reminder
from ding_llm.config import Config
from ding_llm.errors import RunError
from ding_llm.policies.masked import masked_mean

# Rounding alone gives a mean gap of about 1e-5 in fp32 and 0.03 in bf16.
ROUNDING_GAP = {torch.float32: 0.01, torch.bfloat16: 0.1}
# Beyond this, so many importance weights are at their cap that they no longer correct the gradient.
LARGE_GAP = 0.5


class GapWatch:
    """Stops the run if the gap stays beyond what importance weights correct, for `max_failed_steps` batches."""

    def __init__(self, cfg: Config) -> None:
        self._cfg = cfg
        self._streak = 0
        self._reminder = Reminder()

    def check(
        self,
        batch: Mapping[str, Tensor],
        logprob: Tensor,
        measured: Tensor,
        version: int,
        precision: torch.dtype,
        is_corrected: bool,
    ) -> dict[str, float]:
        """Measure the gap, and warn or raise if it is large.

        `logprob` has the learner's values at the `measured` tokens, before any update.
        """
        if "sampler_logprob" not in batch:
            return {}
        gaps = (logprob - batch["sampler_logprob"]).abs()
        known = measured & ~batch["sampler_logprob"].isnan()
        metrics = {"logprob_gap": masked_mean(gaps, known).item()}
        if "version" not in batch:
            return metrics
        # Older tokens, as in replay, are off-policy on purpose.
        allowed_lag = self._cfg.distributed.max_staleness
        versions = batch["version"]
        recent = known & (versions >= 0) & ((version - versions).abs() <= allowed_lag)
        if not recent.any():
            return metrics

        gap = masked_mean(gaps, recent).item()
        if is_corrected or allowed_lag or self._cfg.algorithm.importance_correction is False:
            limit = LARGE_GAP
        else:
            limit = ROUNDING_GAP[torch.bfloat16]  # The engine may compute in bf16 where the learner does not.
        self._streak = self._streak + 1 if gap > limit else 0
        advice = "Lower distributed.max_staleness or train.lr, or look" if allowed_lag else "Look"
        message = (
            f"The sampler's and the learner's log-probs differ by %.3g per token%s. {advice} for edited tokens, "
            "another temperature or an engine with stale weights; `ding-llm doctor` tests for these."
        )
        if self._streak >= self._cfg.max_failed_steps:
            raise RunError(message % (gap, f" in {self._streak} batches in a row, too much to train on"))
        if self._streak:
            self._reminder.warn(message, gap, ", and the run stops if that lasts")
        elif gap > ROUNDING_GAP[precision] and is_corrected and not allowed_lag:
            self._reminder.warn(message, gap, ", which importance weights correct")
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"streak": self._streak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._streak = state["streak"]
