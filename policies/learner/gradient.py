"""The gradient of a whole batch's loss, gathered over micro-batches."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ding_llm.config import Config
from ding_llm.model.cpu.heap import gc_paused
from ding_llm.model.language_model import LanguageModel, Runner
from ding_llm.model.shapes import Shapes
from ding_llm.policies.masked import masked_mean, unread_metrics

from .balance import BalanceTerm
from .joined_rows import JoinedRows, has_split_episodes, unit_of_each_row
from .loss_in_parts import LossInParts
from .microbatch import Microbatch, Splitter
from .objective import Objective

_UNKNOWN_LOGPROB = -1.0
# From a micro-batch's log-probs and entropies, a loss with the whole batch's gradient by them.
_MicrobatchLoss: TypeAlias = Callable[[Microbatch, Tensor, Tensor], Tensor]


class GradientPass:
    """Gives the model the gradient of the whole batch's loss, however the batch is cut, in one of three ways.

    - A built-in loss is called on each micro-batch's own rows, with the whole batch's denominators.
    - A user's loss is called on the whole batch for each micro-batch, with detached placeholders in the other rows.
    - A loss is called only once, after an extra pass that gives all rows their true values, if it couples rows or if
      that is cheaper than the placeholders.

    The first two end with a call on the whole batch, which gives the metrics and checks the gradient.
    The loss gets one row for each episode, while the model gets an episode's rows apart, in any micro-batches.
    A batch without `old_logprob` is on-policy: its old log-probs are the new ones, and cost no pass of their own.
    """

    def __init__(self, cfg: Config, model: Runner, objective: Objective, batch: Mapping[str, Tensor]) -> None:
        self._model = model
        self._objective = objective
        self._batch = batch
        self._episodes = JoinedRows(batch) if has_split_episodes(batch) else None
        self._loss_inputs = self._episodes.join_batch(batch) if self._episodes else batch
        self._splitter = Splitter(batch, rows_per_unit=objective.rows_per_unit)
        self._mask = batch["action_mask"].bool()
        self._entropy = torch.zeros_like(self._mask, dtype=torch.float32)
        guess = batch.get("old_logprob", batch.get("sampler_logprob", self._entropy + torch.nan))
        self.logprob = torch.where(self._mask, guess.float().nan_to_num(_UNKNOWN_LOGPROB), 0)
        self.measured = torch.zeros_like(self._mask)
        """Where `logprob` holds the model's values rather than placeholders."""
        self.logprob_grad = torch.zeros_like(self._entropy)
        """The loss's derivative by each log-prob."""
        self._entropy_grad = torch.zeros_like(self._entropy)
        self._balance = BalanceTerm(cfg, model, self._mask)
        self._logprobs = self._balance.added_to(LanguageModel.logprobs)
        self._skips_rows = cfg.model.fast_path and not self._balance.coef
        """Whether rows without gradient get no pass. The balancing loss has one in every row."""
        self.found_coupling = False
        """Whether the gradient was not the whole batch's, as when a loss couples rows without saying so."""

    def run(self, coupled: bool = False) -> dict[str, Any]:
        """Add the gradient to the model's parameters, and return the metrics. `coupled` forces the single call."""
        coupled = (
            coupled or self._objective.couples_rows or self._placeholders_cost_more() or self._couples_split_episodes()
        )
        with self._balance.watching():
            metrics = self._run_coupled() if coupled else self._run_by_microbatch()
        if balance := self._balance.metrics():
            metrics["total_loss"] += self._balance.coef * balance["balance_loss"]
        return metrics | balance

    def evaluate(self) -> dict[str, Any]:
        """The metrics alone, without the balancing loss."""
        self._measure(self._splitter.rows)
        return self._final_metrics()

    def _placeholders_cost_more(self) -> bool:
        """Whether a user's loss would take longer on the whole batch for each micro-batch than an extra pass does."""
        if self._objective.is_builtin:
            return False
        elements = max(self._mask.numel(), self._loss_inputs["action_mask"].numel())
        tokens = max(self._model.microbatch_tokens, self._batch["tokens"].shape[1])
        return elements > tokens * _loss_elements_per_token(self._model)

    def _couples_split_episodes(self) -> bool:
        """Whether the gradient in one row of an episode depends on its other rows, as under a ratio per sequence.

        It moves the placeholders of some rows, and looks at the gradient of the rest. Coupling that this misses
        shows in `found_coupling`, at the cost of a second backward pass.
        """
        if self._episodes is None:
            return False
        if self._objective.rows_per_unit > 1:  # A micro-batch keeps so many rows together, not so many episodes.
            return True
        gradients = torch.stack(self._loss_gradients())
        continued = self._batch["continued"].bool()[:, None]
        for moved in (continued, ~continued):
            probed = torch.stack(self._loss_gradients(shift=(moved & self._mask).float()))
            if ((probed != gradients) & ~moved & self._mask).any():
                return True
        return False

    def _run_by_microbatch(self) -> dict[str, Any]:
        idle = self._idle_rows()
        trained = [row for row in self._splitter.rows if row not in idle]
        loss_of: _MicrobatchLoss = self._loss_with_placeholders
        if self._objective.is_builtin:
            loss_of = LossInParts(self._objective, self._loss_inputs, self._episodes, self.logprob)
        microbatches, tokens = self._splitter.run(self._model, trained, partial(self._backward, loss_of))
        if not self.measured.any():  # There is no gradient, but the gap to the sampler is still to be checked.
            self._measure(self._splitter.one_pass(self._model))
        was_cut = microbatches > 1 or 0 < len(trained) < len(self.logprob)
        metrics = self._check_gradient() if was_cut else self._final_metrics()
        return metrics | self._work_metrics(trained, microbatches, tokens)

    def _check_gradient(self) -> dict[str, Any]:
        """Set `found_coupling` by one call of the loss on the whole batch. Returns that call's metrics."""
        leaves = self._leaves()
        loss, metrics = self._loss(*leaves)
        exact = torch.where(self._mask, torch.stack(torch.autograd.grad(loss, leaves, materialize_grads=True)), 0)
        used = torch.stack([self.logprob_grad, self._entropy_grad])
        self.found_coupling = bool((exact - used).norm() > 1e-4 * exact.norm())
        return self._plain_metrics(loss, metrics)

    def _loss_with_placeholders(self, microbatch: Microbatch, logprob: Tensor, entropy: Tensor) -> Tensor:
        cells = microbatch.cells
        return self._loss(self.logprob.index_put(cells, logprob), self._entropy.index_put(cells, entropy))[0]

    def _backward(self, loss_of: _MicrobatchLoss, microbatch: Microbatch) -> None:
        """Send one micro-batch forward through the model and the loss, and backward."""
        cells = microbatch.cells
        with gc_paused(), self._model.run_with_grad(self._logprobs, microbatch.shares) as (logprob, entropy, *added):
            self._record(microbatch, logprob, entropy)
            logprob.retain_grad()
            entropy.retain_grad()
            (loss_of(microbatch, logprob, entropy) + self._balance.of_microbatch(added)).backward()
        if logprob.grad is not None:
            self.logprob_grad[cells] = logprob.grad
        if entropy.grad is not None:
            self._entropy_grad[cells] = entropy.grad

    def _run_coupled(self) -> dict[str, Any]:
        """Differentiate the loss at the true values, and send each row's share of that through the model."""
        trained = list(self._splitter.rows)
        self._measure(trained)
        logprob, entropy = self._leaves()
        loss, metrics = self._loss(logprob, entropy)
        loss.backward()
        if logprob.grad is not None:
            self.logprob_grad.copy_(torch.where(self._mask, logprob.grad, 0))
        if entropy.grad is not None:
            self._entropy_grad.copy_(torch.where(self._mask, entropy.grad, 0))
        if self._skips_rows:
            idle = self._zero_rows(self.logprob_grad) & self._zero_rows(self._entropy_grad)
            trained = [row for row in trained if row not in idle]

        def backward(microbatch: Microbatch) -> None:
            cells = microbatch.cells
            with gc_paused(), self._model.run_with_grad(self._logprobs, microbatch.shares) as outputs:
                logprob, entropy, *added = outputs
                linear = (logprob * self.logprob_grad[cells]).sum() + (entropy * self._entropy_grad[cells]).sum()
                (linear + self._balance.of_microbatch(added)).backward()

        metrics = self._plain_metrics(loss, metrics)
        microbatches, tokens = self._splitter.run(self._model, trained, backward)
        return metrics | self._work_metrics(trained, microbatches, tokens)

    def _loss(self, logprob: Tensor, entropy: Tensor) -> tuple[Tensor, dict[str, Any]]:
        measured = self.measured
        if self._episodes:
            logprob, entropy, measured = map(self._episodes.join, (logprob, entropy, measured))
        return self._objective(self._loss_inputs, logprob, entropy, measured)

    def _leaves(self) -> tuple[Tensor, Tensor]:
        """Copies of the log-probs and the entropies, by which the loss can be differentiated without the model."""
        return self.logprob.clone().requires_grad_(), self._entropy.clone().requires_grad_()

    def _loss_gradients(self, shift: Tensor | None = None) -> tuple[Tensor, ...]:
        """The loss's derivatives by the log-probs and the entropies. `shift` first makes tokens less certain."""
        leaves = logprob, entropy = self._leaves()
        if shift is not None:
            logprob, entropy = logprob - shift, entropy + shift
        with unread_metrics(self._objective.is_builtin):
            loss, _ = self._loss(logprob, entropy)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    @torch.no_grad()
    def _measure(self, rows: Iterable[int]) -> None:
        """Replace these rows' placeholders by the model's values."""

        def forward(microbatch: Microbatch) -> None:
            self._record(microbatch, *self._model.run(LanguageModel.logprobs, microbatch.shares))

        self._splitter.run(self._model, rows, forward)

    def _record(self, microbatch: Microbatch, logprob: Tensor, entropy: Tensor) -> None:
        cells = microbatch.cells
        self.logprob[cells] = logprob.detach()
        self._entropy[cells] = entropy.detach()
        self.measured[cells] = torch.ones_like(logprob, dtype=torch.bool)  # A GPU would wait for a plain True.

    def _idle_rows(self) -> set[int]:
        """The rows that need no pass: they have no advantage, and no KL term or regulariser gives them a gradient."""
        if not self._skips_rows or "advantages" not in self._batch or not self._splitter.rows:
            return set()
        idle = self._without_gradient(self._zero_rows(self._batch["advantages"]))
        # That answer came from placeholders. Where they may be off, ask again with the true values.
        unsure = idle
        if self._sampler_logprobs_suffice():
            unsure = idle - self._zero_rows(self._batch["sampler_logprob"].isnan())
        self._measure(sorted(unsure))
        return self._without_gradient(idle) if unsure else idle

    def _sampler_logprobs_suffice(self) -> bool:
        """Whether the sampler's log-probs can stand for the model's in a row without advantage, as on-policy."""
        inputs = self._objective.inputs
        if "sampler_logprob" not in self._batch or "old_logprob" in self._batch or "entropy" in inputs:
            return False
        # Under a correction they may be stale, which matters only to a loss that reads more than the advantages.
        return not self._objective.corrects_staleness or inputs <= {"advantages", "action_mask", "old_logprob"}

    def _without_gradient(self, rows: set[int]) -> set[int]:
        """Those of the rows in whose whole episode, or unit of episodes, the loss has no gradient."""
        if not rows:
            return rows
        logprob_grad, entropy_grad = self._loss_gradients()
        rows = rows & self._zero_rows(logprob_grad) & self._zero_rows(entropy_grad)
        units = unit_of_each_row(self._batch, self._objective.rows_per_unit).tolist()
        busy_units = {units[row] for row in self._splitter.rows.keys() - rows}
        return {row for row in rows if units[row] not in busy_units}

    def _zero_rows(self, values: Tensor) -> set[int]:
        nonzero = ((values.reshape(len(values), -1) != 0) & self._mask).any(1).tolist()
        return {row for row in self._splitter.rows if not nonzero[row]}

    @torch.no_grad()
    def _final_metrics(self) -> dict[str, Any]:
        return self._plain_metrics(*self._loss(self.logprob, self._entropy))

    def _plain_metrics(self, loss: Tensor, metrics: dict[str, Any]) -> dict[str, Any]:
        """The loss's metrics as Python numbers, with the loss itself and the mean entropy."""
        return {
            **{name: _plain(value) for name, value in metrics.items()},
            "total_loss": loss.item(),
            "entropy": masked_mean(self._entropy, self.measured).item(),
        }

    def _work_metrics(self, trained: list[int], microbatches: int, tokens: int) -> dict[str, int]:
        skipped = len(self.logprob) - len(trained)
        return {"skipped_rows": skipped, "microbatches": microbatches, "trained_tokens": tokens}


def _loss_elements_per_token(model: Runner) -> float:
    """Roughly how many elements of [B, T] a loss gets through in the time of one token's forward pass."""
    shapes = Shapes.of(model.config)
    multiplications = shapes.hidden * (shapes.layers * (4 * shapes.hidden + 3 * shapes.mlp) + shapes.vocabulary)
    # A loss is bound by memory and a model by arithmetic, of which a GPU has more to spare.
    per_element = 65_536 if model.device.type == "cuda" else 8_192
    return max(multiplications / per_element, 64)  # The floor is what a token costs in the smallest model.


def _plain(value: Any) -> Any:
    """A metric without its graph, and as a Python number if it is a scalar."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        return value.item()
    return value.detach() if isinstance(value, Tensor) else value
