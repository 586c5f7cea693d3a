"""The gradient of a whole batch's loss, gathered over micro-batches."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.model.cpu.heap import gc_paused
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.policies.masked import masked_mean, unread_metrics

from .microbatch import Microbatch, Splitter
from .objective import Objective

_UNKNOWN_LOGPROB = -1.0


class GradientPass:
    """Calls the loss on full [B, T] tensors for every micro-batch, with detached stand-ins in the other rows.

    So a loss always sees the whole batch's denominators, and the gradient does not depend on how it is cut.
    A loss that couples rows is called once instead, after a pass that gives all rows their true values.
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
        self._entropy_slopes = torch.zeros_like(self._entropy)

    def run(self) -> dict[str, Any]:
        """Add the gradient to the model's parameters, and return the metrics."""
        rows = list(self._splitter.rows)
        if self._objective.couples_rows:
            return self._run_coupled(rows)
        idle = self._idle_rows()
        count, tokens = self._splitter.run(self._model, (row for row in rows if row not in idle), self._backward)
        if not self.measured.any():  # There is no gradient, but the gap is still to be checked.
            self._measure(self._splitter.one_pass(self._model))
        if count > 1:
            true = torch.where(self._mask, torch.stack(self._loss_gradients()), 0)
            used = torch.stack([self.slopes, self._entropy_slopes])
            self.misled = bool((true - used).norm() > 1e-4 * true.norm())
        with torch.no_grad():
            return self._metrics(*self._loss(self.logprob, self._entropy)) | self._work(
                len(rows) - len(idle), count, tokens
            )

    def evaluate(self) -> dict[str, Any]:
        """The metrics alone."""
        self._measure(self._splitter.rows)
        with torch.no_grad():
            return self._metrics(*self._loss(self.logprob, self._entropy))

    def _run_coupled(self, rows: list[int]) -> dict[str, Any]:
        """Differentiates the loss at the true values, and sends each row's share of that through the model."""
        self._measure(rows)
        live = self.logprob.clone().requires_grad_(), self._entropy.clone().requires_grad_()
        loss, metrics = self._loss(*live)
        loss.backward()
        for slopes, values in zip((self.slopes, self._entropy_slopes), live, strict=True):
            if values.grad is not None:
                slopes.copy_(torch.where(self._mask, values.grad, 0))
        idle = self._zero_rows(self.slopes) & self._zero_rows(self._entropy_slopes)
        trained = [row for row in rows if row not in idle or not self._cfg.model.fast_path]

        def backward(part: Microbatch) -> None:
            with gc_paused(), self._model.tracing(LanguageModel.logprobs, part.shares) as values:
                torch.autograd.backward(values, [self.slopes[part.cells], self._entropy_slopes[part.cells]])

        return self._metrics(loss, metrics) | self._work(
            len(trained), *self._splitter.run(self._model, trained, backward)
        )

    def _work(self, rows: int, microbatches: int, tokens: int) -> dict[str, int]:
        return {"skipped_rows": len(self.logprob) - rows, "microbatches": microbatches, "trained_tokens": tokens}

    def _backward(self, part: Microbatch) -> None:
        with gc_paused(), self._model.tracing(LanguageModel.logprobs, part.shares) as (logprob, entropy):
            self._record(part, logprob, entropy)
            logprob.retain_grad()
            entropy.retain_grad()
            live = self.logprob.index_put(part.cells, logprob), self._entropy.index_put(part.cells, entropy)
            with unread_metrics(self._objective.is_builtin):
                self._loss(*live)[0].backward()
        for slopes, values in ((self.slopes, logprob), (self._entropy_slopes, entropy)):
            if values.grad is not None:
                slopes[part.cells] = values.grad

    def _metrics(self, loss: Tensor, metrics: dict[str, Any]) -> dict[str, Any]:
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
