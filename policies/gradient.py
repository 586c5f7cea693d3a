"""The gradient of a whole batch's loss, gathered over micro-batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.model.language_model import LanguageModel

from .masked import masked_mean
from .microbatch import Microbatch, Splitter
from .objective import Objective


class GradientPass:
    """Calls the loss on full [B, T] tensors for every micro-batch, with detached stand-ins in the other rows.

    So a loss always sees the whole batch's denominators, and the gradient does not depend on how it is cut.
    A batch without `old_logprob` is on-policy: its old log-probs are the new ones, and cost no pass of their own.
    """

    def __init__(self, cfg: Config, model: LanguageModel, objective: Objective, batch: Mapping[str, Tensor]) -> None:
        self._cfg, self._model, self._objective, self._batch = cfg, model, objective, batch
        self._splitter = Splitter(batch, cfg.train.tokens_per_microbatch)
        self._entropy = torch.zeros_like(batch["action_mask"], dtype=torch.float32)
        self.logprob = batch.get("old_logprob", batch.get("sampler_logprob", self._entropy)).float().nan_to_num(0)
        self.measured = torch.zeros_like(self._entropy, dtype=torch.bool)
        """Where `logprob` holds the model's values rather than stand-ins."""

    def run(self) -> dict[str, Any]:
        """Add the gradient to the model's parameters, and return the metrics."""
        rows = list(self._splitter.rows)
        if self._objective.couples_rows:
            self._measure(self._split(rows))
        idle = self._idle_rows()
        parts = self._split(row for row in rows if row not in idle)
        for part in parts:
            # No name holds the graph: its small nodes would fragment the memory that the next part reuses.
            self._loss(self.logprob.index_put(part.cells, self._score(part)))[0].backward()
        if not self.measured.any():
            self._measure(self._split(rows)[:1])  # There is no gradient, but the gap is still to be checked.
        with torch.no_grad():
            loss, metrics = self._loss(self.logprob)
        return {
            **{name: value.item() if _is_scalar(value) else value for name, value in metrics.items()},
            "total_loss": loss.item(),
            "entropy": masked_mean(self._entropy, self.measured).item(),
            "skipped_rows": len(self.logprob) - len(rows) + len(idle),
            "microbatches": len(parts),
            "trained_tokens": sum(part.tokens for part in parts),
        }

    def _idle_rows(self) -> set[int]:
        """Rows without advantage that the loss, when asked, gives no gradient. A KL term or a regulariser does."""
        batch = self._batch
        if not self._cfg.model.fast_path or "advantages" not in batch or not self._splitter.rows:
            return set()
        idle = self._without_gradient(self._zero_rows(batch["advantages"]))
        # On-policy, the sampler's log-probs are the model's. Otherwise ask again, with the true values.
        if not self._objective.couples_rows and ("old_logprob" in batch or "sampler_logprob" not in batch):
            self._measure(self._split(sorted(idle)))
            idle = self._without_gradient(idle)
        return idle

    def _without_gradient(self, rows: set[int]) -> set[int]:
        if not rows:
            return rows
        logprob = self.logprob.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(self._loss(logprob)[0], logprob, materialize_grads=True)
        return rows & self._zero_rows(gradient)

    def _zero_rows(self, values: Tensor) -> set[int]:
        nonzero = ((values.reshape(len(values), -1) != 0) & self._batch["action_mask"].bool()).any(1).tolist()
        return {row for row in self._splitter.rows if not nonzero[row]}

    def _loss(self, logprob: Tensor) -> tuple[Tensor, dict[str, Any]]:
        old = self._batch.get("old_logprob", logprob.detach())
        # A row that no sampler scored counts as on-policy.
        return self._objective(logprob, {**self._batch, "old_logprob": torch.where(old.isnan(), logprob.detach(), old)})

    def _split(self, rows: Iterable[int]) -> list[Microbatch]:
        return list(self._splitter.split(self._model, rows))

    def _score(self, part: Microbatch) -> Tensor:
        logprob, entropy = self._model.logprobs(part.rows)
        self.logprob[part.cells] = logprob.detach()
        self._entropy[part.cells] = entropy.detach()
        self.measured[part.cells] = True
        return logprob

    @torch.no_grad()
    def _measure(self, parts: list[Microbatch]) -> None:
        for part in parts:
            self._score(part)


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "item") and getattr(value, "ndim", None) == 0
