"""A language model that samples and learns."""

import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.current_run import current_run
from ding_llm._core.kernel import in_kernel
from ding_llm._core.log import Reminder, logger
from ding_llm._core.signals import commit, interruptible, uninterrupted
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Experience, Problem, collate
from ding_llm.display.objects import remember
from ding_llm.model.language_model import LanguageModel
from ding_llm.rollout import Engine, Workflows
from ding_llm.rollout.engines import make_engine
from ding_llm.storage.state import gathered, publishing

from . import fixed_keys
from .advantages import TokenAdvantageFn
from .counters import Counters
from .learner.gradient import GradientPass
from .learner.guards import Guards
from .learner.microbatch import Splitter
from .learner.minibatch import minibatches
from .learner.models import Models
from .learner.objective import Objective
from .learner.optimizer import Stepper, check_schedule, schedule_factor
from .learner.preparation import Preparer, own_tokens
from .presets import build_loss

_SETTABLE = "`loss`, `engine`, and keys such as `cfg.train.lr`"


class LLMPolicy:
    """Any transformers causal LM with a pluggable loss. Each part loads when it is first needed.

    `loss` is a `PolicyLossFn` or a plain function `(logprob, ...) -> (loss, metrics)`; by default, the preset's.
    `advantage_fn` is for a function that works on padded batches; others go to `advantage_estimator`.
    """

    _newest: ClassVar[Callable[[], "LLMPolicy | None"]]

    def __init__(
        self, cfg: ConfigLike, loss: Callable[..., Any] | None = None, advantage_fn: TokenAdvantageFn | None = None
    ) -> None:
        self.cfg = load_config(cfg)
        if loss is not None and (self.cfg.algorithm.loss or self.cfg.algorithm.loss_args):
            logger.warning("algorithm.loss and algorithm.loss_args have no effect, as the policy was given its loss.")
        self._fixed_keys = fixed_keys.FixedKeys(self.cfg)
        self.loss = build_loss(self.cfg) if loss is None else loss
        self._received: Mapping[str, Tensor] | None = None
        self.models = _make_models(self.cfg)
        self._prepare = Preparer(self.cfg, self.models, advantage_fn)
        self.counters = Counters(self._prepare.penalty, self._update_engine)
        self._fixed_keys.note(fixed_keys.OF_THE_ADVANTAGES)
        self.models.fixed_keys = self._fixed_keys
        self.models.helpers = self._helpers()
        self._device = self.models.device
        self._guards = Guards(self.cfg, self.models)
        self._lock = threading.RLock()
        self._reminder = Reminder()
        check_schedule(self.cfg.train)
        LLMPolicy._newest = weakref.ref(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses an attribute that training would not read. A subclass may have its own."""
        is_made = "_reminder" in vars(self)
        is_unknown = type(self) is LLMPolicy and not name.startswith("_") and name not in dir(self)
        if is_made and (is_unknown or name == "optimizer" or (name == "cfg" and value is not self.cfg)):
            raise AttributeError(f"Setting policy.{name} would have no effect on training. You can set {_SETTABLE}.")
        super().__setattr__(name, value)

    @property
    def loss(self) -> Callable[..., Any]:
        """The policy loss. It can be replaced between steps."""
        return self._objective.loss

    @loss.setter
    def loss(self, loss: Callable[..., Any]) -> None:
        self._objective = Objective(self.cfg, loss)
        self._fixed_keys.note(fixed_keys.OF_THE_LOSS)

    @staticmethod
    def newest() -> "LLMPolicy | None":
        """The policy that this process made last, unless it has been freed."""
        return LLMPolicy._newest()

    @property
    def version(self) -> int:
        """How many batches the weights have been trained on."""
        return self.counters.version

    @version.setter
    def version(self, version: int) -> None:
        self.counters.version = version

    @property
    def stateful_parts(self) -> list[Any]:
        """The loss, the advantage function and the guards. Trainers save their state, which `state_dict` leaves out."""
        return [self.loss, self._prepare.advantage, self._guards]

    @property
    def inputs(self) -> set[str]:
        """The fields of a batch that the loss and the policy's advantage function read."""
        advantage = self._prepare.advantage
        return self._objective.inputs | (advantage.inputs if advantage else set())

    @property
    def model(self) -> Any:
        """The transformers model, with any adapter inside it. With several ranks, a whole copy that is kept in step."""
        return self._lm.module

    @property
    def tokenizer(self) -> Any:
        return self.models.source.tokenizer

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def frozen_dtype(self) -> Any:
        """What `model.frozen_dtype` has come to in this run."""
        return self.models.sizes.frozen_dtype

    @property
    def gpu_parts(self) -> dict[str, str]:
        """Each part of the GPU's path, with `on`, or `off: ` and why. The engine's parts appear once it has started."""
        own = self.models.policy.gpu_parts if self.models.loaded("policy") else {}
        return own | self.models.learner.gpu_parts

    @property
    def learn_mode(self) -> Self:
        """DI-engine's names for a policy's sides that train, collect and evaluate. Each is the policy itself."""
        return self

    collect_mode = eval_mode = learn_mode

    @cached_property
    def engine(self) -> Engine:
        return make_engine(
            self.cfg,
            self.models.source,
            lambda: self._lm,
            self._changed_weights,
            self.version,
            lambda: self.models.sizes.max_concurrent_samples,
        )

    @property
    def has_engine(self) -> bool:
        """Whether the engine has started. Asking does not start it."""
        return "engine" in vars(self)

    def rollout(
        self,
        problems: Sequence[Problem],
        samples_per_prompt: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        workflows: Workflows | None = None,
    ) -> list[Experience]:
        """Replies or episodes, group after group. The defaults come from the config; temperature 0 is greedy."""
        settings = self.cfg.rollout
        samples = settings.samples_per_prompt if samples_per_prompt is None else samples_per_prompt
        temperature = settings.temperature if temperature is None else temperature
        limit = settings.max_new_tokens if max_new_tokens is None else max_new_tokens
        with self._lock:
            self.models.sync()
            play, source, engine = (workflows or self._workflows).run, self.models.source, self.engine
            was_idle = not engine.pending()
            try:
                with interruptible():
                    rows = play(source, engine, self.numbered(problems), samples, temperature, limit)
            except KeyboardInterrupt:
                if was_idle and engine.pending():  # It came before a request could be noted, or aborted.
                    vars(self).pop("engine").close()
                raise
        if in_kernel():
            remember(rows, source.tokenizer)
        return rows

    def forward(self, data: Mapping[str, Tensor]) -> Any:
        """Train on a batch from `collate`. Returns the metrics: a dict, or with several updates a list of them."""
        self._fixed_keys.check()
        settings = self.cfg.train
        updates = settings.epochs_per_batch * settings.minibatches
        outputs: list[dict[str, Any]] = []
        with self._lock, torch.enable_grad():
            if hasattr(vars(self).get("engine"), "sleep"):
                self.engine.sleep()  # type: ignore[attr-defined]
            self._apply_received()
            fitted = self._guards.within_memory
            batch, shared, staleness, trains_critic = fitted(
                data, partial(self._prepare, data, self._objective, self.version, updates)
            )
            factor = self._schedule_factor(batch)
            try:
                for part in self._parts(batch):
                    with interruptible():
                        gradient, metrics = fitted(part, partial(self._gradient, part))
                    if not outputs:  # Only now are the weights those that sampled.
                        shared |= self._gap(part, gradient, staleness)
                    with uninterrupted():
                        if self.cfg.distributed.learners > 1:  # In this process, AdamW's step commits by itself.
                            commit()
                        outputs.append(shared | metrics | self.models.optimizer.step(settings.lr * factor))
                        if trains_critic:
                            own, lr = part | {"action_mask": own_tokens(part)}, self.cfg.critic.lr * factor
                            outputs[-1] |= fitted(own, partial(self.models.critic.update, own, lr))
                    outputs[-1] |= self._guards.metrics()
                    self._guards.check_finite(outputs[-1], part, gradient)
            finally:
                if outputs:
                    self.counters.set_version(self.version + 1)
            self.models.sync()
        return outputs if updates > 1 else outputs[0]

    def evaluate(self, data: Mapping[str, Tensor]) -> dict[str, Any]:
        """The loss and its metrics on a batch, without training."""
        with self._lock:
            self._apply_received()
            batch = self._prepare(data, self._objective, self.version, updates=0).batch
            return GradientPass(self.cfg, self.models.learner, self._objective, batch).evaluate()

    def reference_logprobs(self, experiences: Sequence[Experience]) -> list[np.ndarray]:
        """For each experience, the starting model's log-prob of each action token, and 0 at the other tokens."""
        batch = dict(collate(experiences).items())
        batch["temperature"] = batch["temperature"].nan_to_num(self.cfg.rollout.temperature)
        with self._lock, self.models.reference() as reference:
            scores = Splitter(batch, self.cfg.train.tokens_per_microbatch).logprobs(reference).cpu()
        results = [np.zeros(len(each.tokens), np.float32) for each in experiences]
        for result, each, row, mask in zip(results, experiences, scores, batch["action_mask"].bool(), strict=True):
            result[each.action_mask] = row[mask].numpy()
        return results

    def save_model(self, folder: str | os.PathLike[str], merged: bool | None = None) -> None:
        """Write the model and tokenizer for `from_pretrained`. An earlier save in `folder` is replaced.

        With LoRA, `merged` picks a whole model or the adapter alone; by default, `lora.save` does.
        """
        if current_run.is_skipping:
            logger.warning("%s is left as it is: the resumed policy is from later in the script.", folder)
            return
        merged = self.cfg.lora.save == "merged" if merged is None else merged
        with self._lock, publishing(Path(folder)) as unfinished:
            self._apply_received()
            self.models.save(unfinished, merged)

    def sampler_weights(self) -> Mapping[str, Tensor]:
        """What training changes, by name: each whole parameter once, or with LoRA the adapter. Not always copies."""
        return self.models.trained_weights() if self._received is None else self._received

    def load_sampler_weights(self, version: int, weights: Mapping[str, Tensor]) -> None:
        """Take on another policy's `sampler_weights`, also in replies under way. This loads no model."""
        with self._lock:
            self._received = weights
            if self.models.holds_weights:
                self._apply_received()
            self.counters.set_version(version)

    def close(self) -> None:
        """Free the engine and end any other ranks. Both start again if needed, but the ranks' optimizer is lost."""
        try:
            if (engine := vars(self).pop("engine", None)) is not None:
                engine.close()
                del engine
                if self._device.type == "cuda":  # The sampler's layers refer to themselves.
                    gc.collect()
        finally:
            self.models.close()

    def state_dict(self) -> dict[str, Any]:
        """With LoRA, `model` holds only the adapter. With several ranks, the large leaves are `ShardedTensor`s."""
        self._apply_received()
        return {
            "model": self.models.weights_state(),
            "optimizer": self.models.optimizer.state_dict(),
            "critic": self.models.critic.state_dict() if self.models.loaded("critic") else None,
            "kl_penalty_coef": self._prepare.penalty.kl_coef,
            "version": self.version,
            "draws": self.counters.draws,
            "coupled_loss": self._objective.name if self._objective.couples_rows else None,
            "sizes": self.models.sizes_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            state = gathered(dict(state))
            self.models.load_sizes_state(state.get("sizes"))
            self.models.load_weights_state(state["model"])
            self._received = None
            self.models.optimizer.load_state_dict(state["optimizer"])
            if state["critic"] is not None:
                self.models.critic.load_state_dict(state["critic"])
            if self._prepare.penalty.adaptive and state["kl_penalty_coef"]:
                self._prepare.penalty.kl_coef = state["kl_penalty_coef"]
            self.counters.set_version(state["version"])
            self.counters.draws = state["draws"]
            self._objective.couples_rows |= state.get("coupled_loss") == self._objective.name

    def _undo_point(self) -> Callable[[], None]:
        """What a step changes before it changes the weights."""
        return partial(self.counters.load_state_dict, self.counters.state_dict())

    @property
    def _models(self) -> Models:
        return self.models

    def _drawn(self, problems: Sequence[Problem]) -> list[Problem]:
        return self.numbered(problems)

    def _set_version(self, version: int) -> None:
        self.counters.set_version(version)

    @property
    def _lm(self) -> LanguageModel:
        self._apply_received()
        return self.models.policy

    def _helpers(self) -> tuple[str, ...]:
        """The models beside the policy that its loss and advantages need."""
        inputs, algorithm = self.inputs, self.cfg.algorithm
        needed = {
            "reference": "ref_logprob" in inputs or algorithm.kl_penalty_coef or algorithm.implicit_kl_coef,
            "teacher": "teacher_logprobs" in inputs,
            "critic": "values" in inputs,
        }
        return tuple(role for role, is_needed in needed.items() if is_needed)

    def _apply_received(self) -> None:
        if self._received is not None:
            self.models.load_trained_weights(self._received)
            self._received = None
        self.models.sync()

    def _changed_weights(self) -> Mapping[str, Tensor] | None:
        return self.sampler_weights() if self._received is not None or self.models.holds_weights else None

    @cached_property
    def _workflows(self) -> Workflows:
        return Workflows(self.cfg)

    @property
    def _optimizer(self) -> Stepper:
        return self.models.optimizer

    @_optimizer.setter
    def _optimizer(self, optimizer: Stepper) -> None:
        self.models.optimizer = optimizer

    def numbered(self, problems: Sequence[Problem]) -> list[Problem]:
        """Number those that no fetcher drew, or that come twice, so that each has its own group and seeds."""
        drawn: dict[tuple[int, int], Problem] = {}
        for problem in problems:
            while problem.draw is None or (problem.draw, problem.index) in drawn:
                problem, self.counters.draws = replace(problem, draw=self.counters.draws), self.counters.draws + 1
            drawn[problem.draw, problem.index] = problem
        return list(drawn.values())

    def _schedule_factor(self, batch: Mapping[str, Tensor]) -> float:
        factor = schedule_factor(self.cfg.train, int(batch["step"][0]) if len(batch["step"]) else self.version)
        if factor == 0:
            self._reminder.warn("The schedule has ended, so the learning rate is 0. Raise train.steps.")
        return factor

    def _parts(self, batch: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        settings, rng = self.cfg.train, np.random.default_rng([self.cfg.seed, self.version])
        for _ in range(settings.epochs_per_batch):
            parts = minibatches(batch, settings.minibatches, self._objective.rows_per_unit, rng)
            if len(parts) < settings.minibatches:
                self._reminder.warn("A batch has too few groups for train.minibatches, and makes only %d.", len(parts))
            for rows in (torch.as_tensor(each, device=self._device) for each in parts):
                yield {name: values[rows] for name, values in batch.items()}

    def _gradient(self, batch: dict[str, Tensor]) -> tuple[GradientPass, dict[str, Any]]:
        self.models.optimizer.zero_grad()
        gradient = GradientPass(self.cfg, self.models.learner, self._objective, batch)
        metrics = gradient.run()
        if not gradient.misled:
            return gradient, metrics
        logger.info(
            "The loss %s couples rows or draws random numbers, so from now on it gets all rows' true values, at the "
            "cost of one more pass. Set `couples_rows = True` on it to begin that way.",
            self._objective.name,
        )
        self._objective.couples_rows = True
        return self._gradient(batch)

    def _update_engine(self, version: int) -> None:
        if "engine" in vars(self):
            self.engine.update_weights(version)

    def _gap(self, batch: Mapping[str, Tensor], gradient: GradientPass, staleness: int | None) -> dict[str, float]:
        objective, precision = self._objective, self.models.learner.precision
        is_corrected = objective.weighs or "sampler_logprob" in objective.inputs
        metrics = self._guards.gap.check(
            batch, gradient.logprob, gradient.measured, self.version, precision, is_corrected
        )
        return metrics | ({"staleness": staleness} if metrics and staleness is not None else {})


def _make_models(cfg: Config) -> Models:
    if cfg.distributed.learners == 1:
        return Models(cfg)
    from .learner.sharding.models import ShardedModels  # Imports FSDP, which takes a while.

    return ShardedModels(cfg)
