"""The process of a collector or of the evaluator."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel, Pickler, pack
from ding_llm.cluster.connection import Failure
from ding_llm.config import Config
from ding_llm.config.schema import DistributedConfig
from ding_llm.errors import InputError
from ding_llm.framework import Role, task
from ding_llm.framework.mail import Link
from ding_llm.policies import LLMPolicy
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout import WORKFLOW, Engine

from .weights import Weights

WEIGHTS = "weights"


class Outcome(NamedTuple):
    value: Any
    """A `Failure`, or what the work returned. That is pickled, as Ray would hand arrays over read-only."""
    logs: list[tuple[int, str]]
    load_seconds: float


def pack_work(policy: LLMPolicy, settings: DistributedConfig, work: Callable[[Any], Any]) -> Parcel:
    """Wherever `work` refers to the policy, the worker has a new one that has loaded nothing."""

    cfg = sampling_config(policy.cfg, settings)
    cfg.model.frozen_dtype = policy.frozen_dtype  # Left to itself, a worker might choose another than the learner.
    if "rollout" in vars(policy):
        raise InputError("A collector cannot use a policy.rollout that was assigned. Override it in a subclass.")

    class WithNewPolicy(Pickler):
        def reducer_override(self, value: Any) -> Any:
            if value is not policy:
                return super().reducer_override(value)
            usual = vars(LLMPolicy(cfg)).keys() | set(dir(LLMPolicy))
            added = {name: each for name, each in vars(policy).items() if name not in usual}
            return _new_policy, (type(policy), cfg, policy.tokenizer.chat_template), added or None

    registered = [{name: registry.get(name) for name in registry} for registry in (REWARD_FN, WORKFLOW)]
    fix = "Define it in a module or a file of its own, or let it open such things when it is first called."
    return pack((policy, work, registered), "An environment, tool, reward or middleware", fix, WithNewPolicy)


def sampling_config(cfg: Config, settings: DistributedConfig) -> Config:
    """For a policy that only takes on another's weights."""
    own = cfg.model_copy(deep=True)
    own.distributed, own.train.schedule = settings.model_copy(update={"learners": 1}), "constant"
    own.algorithm = type(own.algorithm)()  # The learner's loss may be registered only there.
    own.model.device = own.model.device.partition(":")[0]  # Ray shows each process only its own GPUs.
    return own


def _new_policy(kind: type[LLMPolicy], cfg: Config, template: Any) -> LLMPolicy:
    LLMPolicy.__init__(policy := object.__new__(kind), cfg)
    policy.tokenizer.chat_template = template
    return policy


class _Following:
    """An engine that looks for new weights before each of its steps."""

    def __init__(self, engine: Engine, look: Callable[[], None]) -> None:
        self._engine, self._look = engine, look

    def step(self) -> Any:
        self._look()
        return self._engine.step()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))


class Worker:
    """A Ray actor. Its messages go back with each result, to appear in the learner's log."""

    def start(self, parcel: Parcel, hub: Any, node: int, role: Role, cores: Callable[[], int]) -> Outcome:
        self._name, self._recorder = f"{role} {node}", _Recorder()
        logger.addHandler(self._recorder)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        self._link, self._serial, self._load_seconds = Link(hub, node), -1, 0.0
        torch.set_num_threads(cores())
        return self._outcome(self._open, parcel, node, role)

    def run(self, job: Parcel, weights: Weights) -> Outcome:
        return self._outcome(self._run, job, weights)

    def close(self) -> None:
        getattr(self._work, "close", bool)()
        self._policy.close()

    def _open(self, parcel: Parcel, node: int, role: Role) -> None:
        self._policy, self._work, registered = parcel.open()
        for registry, entries in zip((REWARD_FN, WORKFLOW), registered, strict=True):
            for name, entry in entries.items():
                registry.register_module(name, force=True)(entry)
        task.router.is_active, task.router.node_id = True, node
        task.start().add_role(role)

    def _run(self, job: Parcel, weights: Weights) -> Any:
        self._load([weights])
        if task.has_role(Role.COLLECTOR) and not isinstance(self._policy.engine, _Following):
            self._policy.engine = _Following(self._policy.engine, self._load)
        return self._work(job.open())

    def _load(self, given: list[Weights] | None = None) -> None:
        newest = max([*(given or []), *self._link.take(WEIGHTS)], key=lambda each: each.serial, default=None)
        if newest and newest.serial > self._serial:
            began = time.perf_counter()
            self._policy.load_sampler_weights(newest.version, newest.get(self._policy.cfg.distributed.timeout_s))
            self._serial, self._load_seconds = newest.serial, time.perf_counter() - began

    def _outcome(self, call: Callable[..., Any], *arguments: Any) -> Outcome:
        try:
            value: Any = cloudpickle.dumps(call(*arguments))
        except (Exception, SystemExit) as error:
            value = Failure.of(error, self._name)
        logs, self._recorder.records = self._recorder.records, []
        return Outcome(value, logs, self._load_seconds)
