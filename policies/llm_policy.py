"""A language model that samples and learns."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, Problem
from ding_llm.errors import InputError
from ding_llm.log import Reminder, logger
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.probe import pick_device, prepare
from ding_llm.model.source import ModelSource, model_source
from ding_llm.rollout import Engine
from ding_llm.rollout.single_turn import single_turn
from ding_llm.rollout.torch_engine import TorchEngine
from ding_llm.storage import publishing

from .gradient import GradientPass
from .masked import masked_mean
from .microbatch import Splitter, score_batch
from .objective import Objective
from .optimizer import Optimizer, check_schedule, learning_rate
from .presets import build_loss

# Rounding alone gives a mean gap of about 1e-5 in fp32 and 0.03 in bf16.
_LARGE_GAP = {torch.float32: 0.01, torch.bfloat16: 0.1}


class LLMPolicy:
    """Any transformers causal LM with a pluggable loss. Each part loads when it is first needed.

    `loss` is a `PolicyLossFn` or a plain function `(logprob, ...) -> (loss, metrics)`; by default, the preset's.
    """

    def __init__(self, cfg: ConfigLike, loss: Callable[..., Any] | None = None) -> None:
        self.cfg = load_config(cfg)
        self.loss = build_loss(self.cfg) if loss is None else loss
        self.version = 0
        """How many batches the weights have been trained on."""
        self._draws = 0
        self._device = pick_device(self.cfg.model)
        self._lock = threading.RLock()
        self._reminder = Reminder()
        check_schedule(self.cfg.train)

    @property
    def loss(self) -> Callable[..., Any]:
        """The policy loss. It can be replaced between steps."""
        return self._objective.loss

    @loss.setter
    def loss(self, loss: Callable[..., Any]) -> None:
        self._objective = Objective(self.cfg, loss)

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self._lm.module

    @property
    def tokenizer(self) -> Any:
        return self._source.tokenizer

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def learn_mode(self) -> Self:
        """DI-engine's name for the side of a policy that trains. Here it is the policy itself."""
        return self

    @cached_property
    def engine(self) -> Engine:
        return TorchEngine(self._lm, self._source.context_tokens, self.cfg.rollout.max_concurrent_samples, self.version)

    def rollout(
        self,
        problems: Sequence[Problem],
        samples_per_prompt: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
    ) -> list[Experience]:
        """Unscored replies, group after group. The defaults come from `rollout.*`; temperature 0 is greedy."""
        settings = self.cfg.rollout
        samples = settings.samples_per_prompt if samples_per_prompt is None else samples_per_prompt
        temperature = settings.temperature if temperature is None else temperature
        limit = settings.max_new_tokens if max_new_tokens is None else max_new_tokens
        with self._lock:
            return single_turn(self.cfg, self._source, self.engine, self._drawn(problems), samples, temperature, limit)

    def forward(self, data: Mapping[str, Tensor]) -> dict[str, Any]:
        """Train on a batch from `collate`, and return the metrics."""
        with self._lock:
            batch, staleness = self._complete(data)
            optimizer = self._optimizer
            optimizer.zero_grad()
            gradient = GradientPass(self.cfg, self._lm, self._objective, batch)
            with torch.enable_grad():
                metrics = gradient.run()
            metrics |= optimizer.step(self._learning_rate(batch))
            metrics |= self._gap(batch, gradient, staleness)
            self._set_version(self.version + 1)
            return metrics

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Write the model and tokenizer for `from_pretrained`. A model that is already in `folder` is replaced."""
        with self._lock, publishing(Path(folder)) as partial:
            self._source.save(self.model, partial)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "version": self.version,
            "draws": self._draws,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self.model.load_state_dict(state["model"])
            self._optimizer.load_state_dict(state["optimizer"])
            self._set_version(state["version"])
            self._draws = state["draws"]

    @cached_property
    def _source(self) -> ModelSource:
        return model_source(self.cfg)

    @cached_property
    def _lm(self) -> LanguageModel:
        model = prepare(self._source.load_weights(self._device), self.cfg.model)
        if self.cfg.train.activation_checkpointing:
            model.checkpoint_layers()
        logger.info(
            "Loaded %s (%.1fM parameters) on %s in %s, on the %s path.",
            self._source.path,
            model.module.num_parameters() / 1e6,
            self._device,
            str(model.compute_dtype).removeprefix("torch."),
            "fast" if model.shares_prefixes else "plain",
        )
        return model

    @cached_property
    def _reference(self) -> LanguageModel:
        return prepare(self._source.load_weights(self._device).requires_grad_(False), self.cfg.model)

    @cached_property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.cfg.train, self.model.parameters())

    def _drawn(self, problems: Sequence[Problem]) -> list[Problem]:
        """Number those that no fetcher drew, or that come twice, so that each has its own group and seeds."""
        drawn: dict[tuple[int, int], Problem] = {}
        for problem in problems:
            while problem.draw is None or (problem.draw, problem.index) in drawn:
                problem, self._draws = replace(problem, draw=self._draws), self._draws + 1
            drawn[problem.draw, problem.index] = problem
        return list(drawn.values())

    def _learning_rate(self, batch: Mapping[str, Tensor]) -> float:
        rate = learning_rate(self.cfg.train, int(batch["step"][0]) if len(batch.get("step", ())) else self.version)
        if rate == 0 < self.cfg.train.lr:
            self._reminder.warn("The schedule has ended, so the learning rate is 0. Raise train.steps.")
        return rate

    def _set_version(self, version: int) -> None:
        self.version = version
        if "engine" in vars(self):
            self.engine.update_weights(version)

    def _complete(self, data: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], int | None]:
        """The batch with all that the objective needs, and how many versions its oldest token is behind, if known."""
        if not hasattr(data, "items") or not {"tokens", "start", "action_mask", "temperature"} <= set(data.keys()):
            raise TypeError(f"A policy trains on a batch from collate(experiences), not on {type(data).__name__}.")
        batch = {name: value.to(self._device) for name, value in data.items()}
        batch["temperature"] = batch["temperature"].nan_to_num(self.cfg.rollout.temperature)
        if "advantages" in batch and (batch["advantages"].isnan() & batch["action_mask"].bool()).any():
            raise InputError("Some rows of the batch have no advantages, or NaN. Give every row its advantages.")
        objective = self._objective
        objective.check({*batch, "old_logprob", "ref_logprob"})
        staleness = None
        if "version" in batch and (sampled := batch["version"][batch["version"] >= 0]).numel():
            staleness = int((self.version - sampled).abs().max())
        if staleness != 0 and "sampler_logprob" in batch:
            batch.setdefault("old_logprob", batch["sampler_logprob"])
        if objective.needs_reference and "ref_logprob" not in batch:
            splitter = Splitter(batch, self.cfg.train.tokens_per_microbatch)
            batch["ref_logprob"] = score_batch(self._reference, splitter, batch["action_mask"])
        return batch, staleness

    def _gap(self, batch: Mapping[str, Tensor], gradient: GradientPass, staleness: int | None) -> dict[str, float]:
        if "sampler_logprob" not in batch:
            return {}
        sampler = batch["sampler_logprob"]
        gap = masked_mean((gradient.logprob - sampler).abs(), gradient.measured & ~sampler.isnan()).item()
        if staleness == 0 and not gap <= _LARGE_GAP[self._lm.compute_dtype]:
            self._reminder.warn(
                "The sampler's and the learner's log-probs differ by %.3g per token, although both should have the "
                "same weights. The gradient is biased: look for edited tokens, another temperature, or stale weights.",
                gap,
            )
        return {"logprob_gap": gap} | ({} if staleness is None else {"staleness": staleness})
