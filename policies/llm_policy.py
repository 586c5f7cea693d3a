"""A language model that samples and learns."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar, Concatenate, NoReturn, ParamSpec, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.current_run import current_run
from ding_llm._core.log import logger
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience, Problem
from ding_llm.display.objects import attach_tokenizer
from ding_llm.errors import InputError
from ding_llm.model.weight_stream import LazyWeights
from ding_llm.rollout import Engine, Workflows
from ding_llm.rollout.engine import WeightsLost
from ding_llm.rollout.options import Sampling
from ding_llm.storage.publish import publishing

from .advantages import TokenAdvantageFn
from .counters import Counters
from .inference import Inference
from .learner.learner import Learner
from .learner.optimizer_choice import OwnOptimizer
from .own_parts import make_models, write_own_parts
from .presets import build_loss
from .upgrade import with_frozen_towers

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _locked(method: Callable[Concatenate["LLMPolicy", _P], _T]) -> Callable[Concatenate["LLMPolicy", _P], _T]:
    """Run a method under the policy's lock, so that one thread never samples while another changes the weights."""

    @wraps(method)
    def locked(self: "LLMPolicy", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with self._lock:
            return method(self, *args, **kwargs)

    return locked


class LLMPolicy:
    """Any transformers causal LM with a pluggable loss. Each part loads when it is first needed.

    `loss` is a `PolicyLossFn` or a plain function `(logprob, ...) -> (loss, metrics)`; by default, the preset's.
    `advantage_fn` is for a function that works on padded batches; others go to `advantage_estimator`.

    `model`, a transformers model or a `PeftModel`, is trained in place. It and `tokenizer` take the place of what
    `model.path` holds, also for the middleware that are then made from this `cfg`.
    `optimizer` is a torch optimizer of the model's weights, or a function or class that makes one.
    """

    _newest: ClassVar[Callable[[], "LLMPolicy | None"]] = staticmethod(lambda: None)
    _is_initialized = False
    _is_training = False

    def __init__(
        self,
        cfg: ConfigLike,
        loss: Callable[..., Any] | None = None,
        advantage_fn: TokenAdvantageFn | None = None,
        *,
        model: Any = None,
        tokenizer: Any = None,
        optimizer: OwnOptimizer | None = None,
    ) -> None:
        self.cfg = load_config(cfg)
        if loss is None:
            loss = build_loss(self.cfg)
        elif self.cfg.algorithm.loss or self.cfg.algorithm.loss_args:
            logger.warning("algorithm.loss and algorithm.loss_args have no effect, as the policy was given its loss.")
        self.models = make_models(self.cfg, model, tokenizer, optimizer)
        self._learner = Learner(self.cfg, self.models, loss, advantage_fn)
        self._inference = Inference(self.cfg, self.models)
        self.counters = Counters(self._learner.kl_penalty, self._inference.update_weights)
        self._device = self.models.device  # The name that DI-engine's trainers read.
        self._lock = threading.RLock()
        self.rollout_lock: AbstractContextManager[Any] = self._lock
        """What a rollout holds. A collector sets another, as its engine takes `lock` for each call."""
        self.on_model_access: Callable[[], None] = lambda: None
        """Called before `model` is handed out. A collector then keeps its weights still during each job."""
        self._is_initialized = True
        LLMPolicy._newest = weakref.ref(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse an attribute that training would not read. A subclass may have its own."""
        if self._is_initialized and self._would_ignore(name, value):
            raise AttributeError(
                f"Setting policy.{name} would have no effect on training. "
                "You can set `loss`, `engine`, and keys such as `cfg.train.lr`, and pass an optimizer to LLMPolicy."
            )
        super().__setattr__(name, value)

    def rollout(
        self,
        problems: Sequence[Problem],
        samples_per_prompt: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        workflows: Workflows | None = None,
        **options: Any,
    ) -> list[Experience]:
        """Sample replies or episodes, group after group. The defaults come from the config; temperature 0 is greedy.

        `options` are `top_p`, `top_k`, `min_p`, `stop`, `thinking_tokens` (-1 for no limit) and `seed`, and
        `for_training=False` for replies that need no kept sets.
        """
        options.update(samples_per_prompt=samples_per_prompt, temperature=temperature, max_new_tokens=max_new_tokens)
        sampling = Sampling.of(self.cfg, options, "the options of a rollout")
        sampling.check(self.models.source)
        with self.rollout_lock:
            self.models.sync_ranks()
            if not self._is_training:  # A loss may sample, and the step's gradients must outlast that.
                self.models.free_memory()
            workflows = workflows or self._inference.workflows
            engine = self.engine
            self._inference.send_edits_to_vllm(self.version)
            rows = self._inference.play(workflows, engine, self.numbered(problems), sampling)
        attach_tokenizer(rows, self.tokenizer)
        return rows

    @_locked
    @torch.enable_grad()
    def forward(self, data: Mapping[str, Tensor]) -> Any:
        """Train on a batch from `collate`. Returns the metrics: a dict, or with several updates a list of them."""
        learner = self._learner
        self.models.fixed_keys.check()
        self.models.check_exact()
        self._inference.sleep()

        prepared = learner.prepare(data, self.version)
        lr_factor = learner.lr_factor(prepared.batch, self.version)
        batch_metrics = prepared.metrics
        outputs: list[dict[str, Any]] = []
        self._is_training = True
        try:
            for minibatch in learner.minibatches(prepared.batch, self.version):
                gradient, loss_metrics = learner.forward_backward(minibatch)
                if not outputs:  # Only before the first update are the weights those that sampled.
                    batch_metrics |= learner.check_logprob_gap(minibatch, gradient, self.version, prepared.staleness)
                with learner.atomic_update():
                    metrics = batch_metrics | loss_metrics | learner.clip_and_step(self.cfg.train.lr * lr_factor)
                    outputs.append(metrics)
                    if prepared.trains_critic:
                        metrics |= learner.update_critic(minibatch, self.cfg.critic.lr * lr_factor)
                metrics |= learner.guards.metrics()
                learner.guards.check_finite(metrics, minibatch, gradient)
        finally:
            self._is_training = False
            if outputs:  # The weights have changed, also if a later minibatch failed.
                self.counters.set_version(self.version + 1)
        self.models.sync_ranks()
        if self.has_engine:
            self.models.free_memory()
        return outputs if learner.updates_per_batch > 1 else outputs[0]

    @_locked
    def evaluate(self, data: Mapping[str, Tensor]) -> dict[str, Any]:
        """The loss and its metrics on a batch, without training."""
        self._inference.sleep_if_idle()
        return self._learner.evaluate(data, self.version)

    @_locked
    def reference_logprobs(self, experiences: Sequence[Experience]) -> list[np.ndarray]:
        """For each experience, the starting model's log-prob of each action token, and 0 at the other tokens."""
        self._inference.sleep_if_idle()
        return self._learner.reference_logprobs(experiences)

    @_locked
    def teacher_logprobs(self, experiences: Sequence[Experience]) -> list[np.ndarray]:
        """The same by the teacher. That is the policy itself if there is a hint, and no `algorithm.teacher_path`."""
        self._inference.sleep_if_idle()
        return self._learner.teacher_logprobs(experiences)

    def numbered(self, problems: Sequence[Problem]) -> list[Problem]:
        """Number the problems that no fetcher drew, or that come twice, so that each has its own group and seeds."""
        numbered: dict[tuple[int, int], Problem] = {}
        for problem in problems:
            while problem.draw is None or (problem.draw, problem.index) in numbered:
                problem = replace(problem, draw=self.counters.draws)
                self.counters.draws += 1
            numbered[problem.draw, problem.index] = problem
        return list(numbered.values())

    @staticmethod
    def newest() -> "LLMPolicy | None":
        """The policy that this process made last, unless it has been freed."""
        return LLMPolicy._newest()

    @property
    def loss(self) -> Callable[..., Any]:
        """The policy loss. It can be replaced between steps."""
        return self._learner.objective.loss

    @loss.setter
    def loss(self, loss: Callable[..., Any]) -> None:
        self._learner.set_loss(loss)

    @property
    def engine(self) -> Engine:
        """What samples the tokens. It starts when it is first asked for, and can be replaced."""
        if self._inference.engine is None:
            return self._inference.start_engine(self.version)
        return self._inference.engine

    @engine.setter
    def engine(self, engine: Engine) -> None:
        self._inference.engine = engine

    @property
    def lock(self) -> threading.RLock:
        """While one thread holds it, no other changes the weights."""
        return self._lock

    @property
    def has_engine(self) -> bool:
        """Whether the engine has started. Asking does not start it."""
        return self._inference.engine is not None

    @property
    def version(self) -> int:
        """How many batches the weights have been trained on."""
        return self.counters.version

    @version.setter
    def version(self, version: int) -> None:
        self.counters.version = version

    @property
    def inputs(self) -> set[str]:
        """The fields of a batch that the loss and the policy's advantage function read."""
        return self._learner.inputs

    @property
    def model(self) -> Any:
        """The transformers model, with any adapter inside it. With several ranks, a whole copy that is kept in step."""
        self.on_model_access()
        module = self.models.current_policy().module
        self._inference.watch(module, self.version)
        return module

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
        parts = self.models.policy.gpu_parts if self.models.loaded("policy") else {}
        return parts | self.models.learner.gpu_parts

    @property
    def learn_mode(self) -> Self:
        """DI-engine's names for a policy's sides that train, collect and evaluate. Each is the policy itself."""
        return self

    collect_mode = eval_mode = learn_mode

    def sampler_weights(self) -> Mapping[str, Tensor]:
        """What training changes, by name: each whole parameter once, or with LoRA the adapter. Not always copies.

        With several ranks, a weight is gathered each time that it is read.
        """
        self._inference.check_edits_reach_workers()
        return self.models.sampler_weights()

    @_locked
    def load_sampler_weights(self, version: int, weights: Mapping[str, Tensor]) -> None:
        """Take on another policy's `sampler_weights`, also in replies under way.

        This loads no model, unless the weights can be read only once: for those, the engine starts.
        """
        if isinstance(weights, LazyWeights) and weights.once and not self.models.holds_weights:
            self.models.forget_received()
            engine = self.engine
            if not self.models.holds_weights:  # The engine has a model of its own, and is the only one to get them.
                self.models.receive(LazyWeights(weights.shapes, _fetch_lost_weights))
                self.counters.set_version(version)
                engine.update_weights(version, weights)
                return
        self.models.receive(weights)
        self.counters.set_version(version)

    @_locked
    def save_model(self, folder: str | os.PathLike[str], merged: bool | None = None) -> None:
        """Write the model and tokenizer for `from_pretrained`. An earlier save in `folder` is replaced.

        With LoRA, `merged` picks a whole model or the adapter alone; by default, `lora.save` does. A given model is
        by default saved whole, as no folder is known to hold its base.
        """
        if current_run.is_skipping:
            logger.warning("%s is left as it is: the resumed policy is from later in the script.", folder)
            return
        self.models.check_exact()
        if merged is None:
            merged = self.cfg.lora.save == "merged" or self.models.source.is_given
        with publishing(Path(folder)) as unfinished:
            self.models.refresh()
            self.models.save(unfinished, merged)
            write_own_parts(self.models, unfinished)

    @property
    def stateful_parts(self) -> list[Any]:
        """The loss, the advantage function and the guards. Trainers save their state, which `state_dict` leaves out."""
        return [self.loss, self._learner.advantage_fn, self._learner.guards]

    def state_dict(self) -> dict[str, Any]:
        """With LoRA, `model` holds only the adapter. With several ranks, the large leaves are `ShardedTensor`s."""
        objective = self._learner.objective
        self.models.check_exact()
        self.models.refresh()
        return {
            "model": self.models.weights_state(),
            "optimizer": self.models.optimizer.state_dict(),
            "critic": self.models.critic.state_dict() if self.models.loaded("critic") else None,
            **self.counters.state_dict(),
            "coupled_loss": objective.name if objective.couples_rows else None,
            "sizes": self.models.sizes_state(),
            "train_vision": self.cfg.model.train_vision,
            "own_parts": self.models.own_parts(),
            "start": self.models.start_state(),
        }

    @_locked
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("train_vision") not in (None, self.cfg.model.train_vision):
            raise InputError(
                "The checkpoint's run had another model.train_vision, so its optimizer is for other weights. "
                "Undo that change, or begin a new run from its saved model."
            )
        state = with_frozen_towers(self.models.readable(state), self.cfg, self.models)
        self.models.load_sizes_state(state.get("sizes"))
        _check_own_parts(state.get("own_parts", {}), self.models.own_parts())
        self.models.load_start_state(state.get("start", {}))
        self.models.load_weights_state(state["model"])
        self.models.forget_received()
        self.models.are_rounded = False
        self.models.optimizer.load_state_dict(state["optimizer"])
        if state["critic"] is not None:
            self.models.critic.load_state_dict(state["critic"])
        if self._learner.kl_penalty.adaptive and state["kl_penalty_coef"]:  # A fixed one comes from the config.
            self._learner.kl_penalty.kl_coef = state["kl_penalty_coef"]
        self.counters.set_version(state["version"])
        self.counters.draws = state["draws"]
        if state.get("coupled_loss") == self._learner.objective.name:
            self._learner.objective.couples_rows = True

    def close(self) -> None:
        """Free the engine and end any other ranks. Both start again if needed, but the ranks' optimizer is lost."""
        try:
            self._inference.close()
        finally:
            self.models.close()

    def _would_ignore(self, name: str, value: Any) -> bool:
        if name == "optimizer":
            return True
        if name in ("cfg", "models", "counters"):  # The policy's parts hold on to these.
            return value is not getattr(self, name)
        return type(self) is LLMPolicy and not name.startswith("_") and name not in dir(self)


def _fetch_lost_weights(names: Sequence[str], dtype: torch.dtype | None) -> NoReturn:
    raise WeightsLost("The newest weights went straight to the engine, and this process has no copy. Send them again.")


def _check_own_parts(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if differing := [name for name in {**before, **now} if before.get(name) != now.get(name)]:
        raise InputError(
            f"The checkpoint's policy and this one differ in the {' and '.join(differing)} that they were given. "
            "Resume with the script that began the run, or begin a new run from its saved model."
        )
