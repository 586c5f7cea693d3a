"""The gradient of a whole batch's loss, gathered over micro-batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.model.heap import gc_paused
from ding_llm.model.language_model import LanguageModel, Runner

from .masked import masked_mean, unread_metrics
from .microbatch import Microbatch, Splitter
from .objective import Objective

_UNKNOWN_LOGPROB = -1.0


class GradientPass:
    """Calls the loss on full [B, T] tensors for every micro-batch, with detached stand-ins in the other rows.

    So a loss always sees the whole batch's denominators, and the gradient does not depend on how it is cut.
    A batch without `old_logprob` is on-policy: its old log-probs are the new ones, and cost no pass of their own.
    """

    def __init__(self, cfg: Config, model: Runner, objective: Objective, batch: Mapping[str, Tensor]) -> None:
        self._cfg, self._model, self._objective, self._batch = cfg, model, objective, batch
        self._splitter = Splitter(batch, cfg.train.tokens_per_microbatch, objective.rows_per_unit)
        self._mask = batch["action_mask"].bool()
        self._entropy = torch.zeros_like(self._mask, dtype=torch.float32)
        guess = batch.get("old_logprob", batch.get("sampler_logprob", self._entropy + torch.nan))
        self.logprob = torch.where(self._mask, guess.float().nan_to_num(_UNKNOWN_LOGPROB), 0)
        self.measured = torch.zeros_like(self._mask)
        """Where `logprob` holds the model's values rather than stand-ins."""
        self.misled = False
        """Whether the stand-ins changed the gradient, which means that the loss couples rows without saying so."""
        self.slopes = torch.zeros_like(self._entropy)
        """The loss's derivative by each log-prob."""

    def run(self) -> dict[str, Any]:
        """Add the gradient to the model's parameters, and return the metrics."""
        rows = list(self._splitter.rows)
        if self._objective.couples_rows:
            self._measure(rows)
        idle = self._idle_rows()
        count, tokens = self._splitter.run(self._model, (row for row in rows if row not in idle), self._backward)
        if not self.measured.any():  # There is no gradient, but the gap is still to be checked.
            self._measure(self._splitter.one_pass(self._model))
        if count > 1:
            true = torch.where(self._mask, self._loss_gradients()[0], 0)
            self.misled = bool((true - self.slopes).norm() > 0.01 * true.norm() + 1e-6)
        return self._metrics() | {
            "skipped_rows": len(self.logprob) - len(rows) + len(idle),
            "microbatches": count,
            "trained_tokens": tokens,
        }

    def evaluate(self) -> dict[str, Any]:
        """The metrics alone."""
        self._measure(self._splitter.rows)
        return self._metrics()

    def _backward(self, part: Microbatch) -> None:
        with gc_paused(), self._model.tracing(LanguageModel.logprobs, part.shares) as (logprob, entropy):
            self._record(part, logprob, entropy)
            logprob.retain_grad()
            live = self.logprob.index_put(part.cells, logprob), self._entropy.index_put(part.cells, entropy)
            with unread_metrics(self._objective.is_builtin):
                self._loss(*live)[0].backward()
        if logprob.grad is not None:
            self.slopes[part.cells] = logprob.grad

    @torch.no_grad()
    def _metrics(self) -> dict[str, Any]:
        loss, metrics = self._loss(self.logprob, self._entropy)
        return {
            **{name: value.item() if _is_scalar(value) else value for name, value in metrics.items()},
            "total_loss": loss.item(),
            "entropy": masked_mean(self._entropy, self.measured).item(),
        }

    def _idle_rows(self) -> set[int]:
        """Rows without advantage that the loss, when asked, gives no gradient. A KL term or a regulariser does."""
        batch = self._batch
        if not self._cfg.model.fast_path or "advantages" not in batch or not self._splitter.rows:
            return set()
        idle = self._without_gradient(self._zero_rows(batch["advantages"]))
        if self._objective.couples_rows:
            return idle
        # On-policy, the sampler's log-probs are the model's. For any other row, ask again with the true values.
        unsure = idle
        # Under a correction they may be stale, which matters only to a loss that reads more than the advantages.
        stale = self._objective.corrects and self._objective.inputs - {"advantages", "action_mask", "old_logprob"}
        if (
            "sampler_logprob" in batch
            and "old_logprob" not in batch
            and "entropy" not in self._objective.inputs
            and not stale
        ):
            unsure = idle - self._zero_rows(batch["sampler_logprob"].isnan())
        self._measure(sorted(unsure))
        return self._without_gradient(idle) if unsure else idle

    def _without_gradient(self, rows: set[int]) -> set[int]:
        if not rows:
            return rows
        by_logprob, by_entropy = self._loss_gradients()
        rows = rows & self._zero_rows(by_logprob) & self._zero_rows(by_entropy)
        size = self._objective.rows_per_unit
        busy = {row // size for row in self._splitter.rows.keys() - rows}
        return {row for row in rows if row // size not in busy}

    def _loss_gradients(self) -> tuple[Tensor, ...]:
        live = self.logprob.clone().requires_grad_(), self._entropy.clone().requires_grad_()
        return torch.autograd.grad(self._loss(*live)[0], live, materialize_grads=True)

    def _zero_rows(self, values: Tensor) -> set[int]:
        nonzero = ((values.reshape(len(values), -1) != 0) & self._mask).any(1).tolist()
        return {row for row in self._splitter.rows if not nonzero[row]}

    def _loss(self, logprob: Tensor, entropy: Tensor) -> tuple[Tensor, dict[str, Any]]:
        old = self._batch.get("old_logprob", logprob.detach())
        # A row that no sampler scored counts as on-policy.
        old = torch.where(old.isnan(), logprob.detach(), old)
        return self._objective(
            {**self._batch, "logprob": logprob, "entropy": entropy, "old_logprob": old}, self.measured
        )

    def _record(self, part: Microbatch, logprob: Tensor, entropy: Tensor) -> None:
        self.logprob[part.cells] = logprob.detach()
        self._entropy[part.cells] = entropy.detach()
        self.measured[part.cells] = torch.ones_like(logprob, dtype=torch.bool)  # A GPU would wait for a plain True.

    @torch.no_grad()
    def _measure(self, rows: Iterable[int]) -> None:
        model = self._model
        self._splitter.run(
            model, rows, lambda part: self._record(part, *model.run(LanguageModel.logprobs, part.shares))
        )


def _is_scalar(value: Any) -> bool:
    return hasattr(value, "item") and getattr(value, "ndim", None) == 0
