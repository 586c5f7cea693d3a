"""The side of a policy that trains. `LLMPolicy.forward` calls these methods in the order in which they stand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import Reminder, logger
from ding_llm._core.signals import interruptible, uninterrupted
from ding_llm.config import Config
from ding_llm.data import Experience, collate
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.policies.fixed_keys import ADVANTAGE_KEYS, LOSS_KEYS

from .gradient import GradientPass
from .guards import Guards
from .microbatch import Splitter
from .minibatch import split_into_minibatches
from .models import Models
from .objective import Objective
from .optimizer import check_schedule, schedule_factor
from .optimizer_choice import check_optimizer
from .preparation import Prepared, Preparer, check_teacher_can_read, own_tokens


class Learner:
    """The parts of a training step. Those that run a model try again with smaller passes if memory runs out."""

    def __init__(
        self, cfg: Config, models: Models, loss: Callable[..., Any], advantage_fn: TokenAdvantageFn | None
    ) -> None:
        self._cfg = cfg
        self._models = models
        self._reminder = Reminder()
        self.set_loss(loss)
        self._preparer = Preparer(cfg, models, advantage_fn)
        self.advantage_fn = self._preparer.advantage_fn
        self.kl_penalty = self._preparer.kl_penalty
        self.guards = Guards(cfg, models)
        models.fixed_keys.record(ADVANTAGE_KEYS)
        check_schedule(cfg.train)
        check_optimizer(cfg.train)
        models.plan_for(self._helper_roles())

    def set_loss(self, loss: Callable[..., Any]) -> None:
        self.objective = Objective(self._cfg, loss)
        self._models.fixed_keys.record(LOSS_KEYS)

    @property
    def inputs(self) -> set[str]:
        """The fields of a batch that the loss and the advantage function read."""
        return self.objective.inputs | (self.advantage_fn.inputs if self.advantage_fn else set())

    @property
    def updates_per_batch(self) -> int:
        return self._cfg.train.epochs_per_batch * self._cfg.train.minibatches

    def prepare(self, data: Mapping[str, Tensor], version: int) -> Prepared:
        """Move a batch to the device, and add the log-probs, values and advantages that the loss needs."""
        self._models.refresh()
        return self.guards.retry_out_of_memory(
            data, lambda: self._preparer.prepare(data, self.objective, version, self.updates_per_batch)
        )

    def lr_factor(self, batch: Mapping[str, Tensor], version: int) -> float:
        """The schedule's share of the peak learning rate, at the batch's step."""
        step = int(batch["step"][0]) if len(batch["step"]) else version
        factor = schedule_factor(self._cfg.train, step)
        if factor == 0:
            self._reminder.warn("The schedule has ended, so the learning rate is 0. Raise train.steps.")
        return factor

    def minibatches(self, batch: Mapping[str, Tensor], version: int) -> Iterator[dict[str, Tensor]]:
        """The rows of each optimizer step, epoch after epoch."""
        settings = self._cfg.train
        rng = np.random.default_rng([self._cfg.seed, version])
        for _ in range(settings.epochs_per_batch):
            parts = split_into_minibatches(batch, settings.minibatches, self.objective.rows_per_unit, rng)
            if len(parts) < settings.minibatches:
                self._reminder.warn("A batch has too few groups for train.minibatches, and makes only %d.", len(parts))
            for part in parts:
                rows = torch.as_tensor(part, device=self._models.device)
                yield {name: values[rows] for name, values in batch.items()}

    def forward_backward(self, minibatch: Mapping[str, Tensor]) -> tuple[GradientPass, dict[str, Any]]:
        """Leave the loss's gradient in the parameters. Returns the pass, with its log-probs, and the loss's metrics."""
        self._models.make_room_for(minibatch["tokens"].shape[1])
        with interruptible():
            return self.guards.retry_out_of_memory(minibatch, lambda: self._compute_gradient(minibatch))

    def check_logprob_gap(
        self, minibatch: Mapping[str, Tensor], gradient: GradientPass, version: int, staleness: int | None
    ) -> dict[str, float]:
        """Compare the learner's log-probs with the sampler's. Raises if they stay too far apart."""
        is_corrected = self.objective.uses_importance_weights or "sampler_logprob" in self.objective.inputs
        metrics = self.guards.gap.check(
            minibatch, gradient.logprob, gradient.measured, version, self._models.learner.precision, is_corrected
        )
        if metrics and staleness is not None:
            metrics["staleness"] = staleness
        return metrics

    def atomic_update(self) -> AbstractContextManager[None]:
        """A block in which signals wait, so that the policy and the critic are never left half updated."""
        return uninterrupted()

    def clip_and_step(self, lr: float) -> dict[str, float]:
        """Clip the gradient and take an optimizer step, unless the gradient is not finite."""
        return self._models.optimizer.step(lr)

    def update_critic(self, minibatch: Mapping[str, Tensor], lr: float) -> dict[str, float]:
        """Take one step of the critic, on the tokens that the policy itself sampled."""
        own = {**minibatch, "action_mask": own_tokens(minibatch)}
        critic = self._models.critic
        return self.guards.retry_out_of_memory(own, lambda: critic.update(own, lr))

    def evaluate(self, data: Mapping[str, Tensor], version: int) -> dict[str, Any]:
        """The loss and its metrics, without a gradient."""
        self._models.refresh()
        batch = self._preparer.prepare(data, self.objective, version, updates=0).batch
        return GradientPass(self._cfg, self._models.learner, self.objective, batch).evaluate()

    def reference_logprobs(self, experiences: Sequence[Experience]) -> list[np.ndarray]:
        """The reference model's log-probs, aligned with each experience's tokens."""
        batch = self._batch_to_score(experiences)
        self._models.follow_config()
        with self._models.reference() as reference:
            return _aligned(Splitter(batch).logprobs(reference), batch, experiences)

    def teacher_logprobs(self, experiences: Sequence[Experience]) -> list[np.ndarray]:
        """The same for the teacher."""
        batch = self._batch_to_score(experiences)
        self._models.refresh()
        teacher = self._models.teacher
        check_teacher_can_read(teacher, batch)
        logprobs = self.guards.retry_out_of_memory(batch, lambda: Splitter(batch).logprobs(teacher))
        return _aligned(logprobs, batch, experiences)

    def _batch_to_score(self, experiences: Sequence[Experience]) -> dict[str, Tensor]:
        batch = dict(collate(experiences).items())
        batch["temperature"] = batch["temperature"].nan_to_num(self._cfg.rollout.temperature)
        return batch

    def _compute_gradient(
        self, minibatch: Mapping[str, Tensor], coupled: bool = False
    ) -> tuple[GradientPass, dict[str, Any]]:
        self._models.optimizer.zero_grad()
        gradient = GradientPass(self._cfg, self._models.learner, self.objective, minibatch)
        metrics = gradient.run(coupled)
        if not gradient.found_coupling:
            return gradient, metrics
        if self.objective.is_builtin:  # Rounding can put a ratio on the other side of its clip, which does not last.
            logger.info("The loss %s has another gradient on the whole batch, so it is redone.", self.objective.name)
        else:
            logger.info(
                "The loss %s couples rows or draws random numbers, so from now on it gets all rows' true values, at "
                "the cost of one more pass. Set `couples_rows = True` on it to begin that way.",
                self.objective.name,
            )
            self.objective.couples_rows = True
        return self._compute_gradient(minibatch, coupled=True)

    def _helper_roles(self) -> tuple[str, ...]:
        """The models beside the policy that its loss and advantages need."""
        algorithm = self._cfg.algorithm
        roles = []
        if "ref_logprob" in self.inputs or algorithm.kl_penalty_coef or algorithm.implicit_kl_coef:
            roles.append("reference")
        teaches_itself = algorithm.teacher_hint and not algorithm.teacher_path
        if "teacher_logprobs" in self.inputs and not teaches_itself:
            roles.append("teacher")
        if "values" in self.inputs:
            roles.append("critic")
        return tuple(roles)


def _aligned(logprobs: Tensor, batch: Mapping[str, Tensor], experiences: Sequence[Experience]) -> list[np.ndarray]:
    """A batch's [B, T] values as an array for each experience, as long as its tokens."""
    results = []
    for experience, row, mask in zip(experiences, logprobs.cpu(), batch["action_mask"].bool(), strict=True):
        aligned = np.zeros(len(experience.tokens), np.float32)
        aligned[experience.action_mask] = row[mask].numpy()
        results.append(aligned)
    return results
