"""The process of a collector or of the evaluator, and what it is sent when it starts."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel, Pickler, pack
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.scheduling import cores_per_process
from ding_llm.config import Config
from ding_llm.config.schema import AlgorithmConfig, DistributedConfig
from ding_llm.errors import InputError
from ding_llm.framework import Role, task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout import WORKFLOW, Engine

from .channels import WEIGHTS
from .channels.link import Hub, Link
from .channels.weights import Weights

# What a user has registered in the learner's process is registered in each worker too.
_REGISTRIES = (REWARD_FN, WORKFLOW)


class JobHandler(Protocol):
    """What a worker does with each job. Every worker has its own copy."""

    def run(self, job: Any) -> Any: ...

    def close(self) -> None: ...


class Outcome(NamedTuple):
    """A worker's answer to a call."""

    value: bytes | Failure
    """What the handler returned is pickled, as Ray would hand arrays over read-only."""
    logs: list[tuple[int, str]]
    """The levels and messages that were logged meanwhile, to appear in the learner's log."""
    load_seconds: float
    """How long the last weights took to load."""


class CpuThreads(NamedTuple):
    """How many threads a process may compute with."""

    fixed: int | None
    """The user's choice, if there is one."""
    processes_per_node: int

    def on_this_machine(self) -> int:
        return self.fixed or cores_per_process(self.processes_per_node)


class Worker:
    """A Ray actor with a policy of its own, which takes on the learner's weights."""

    def start(self, setup: Parcel, hub: Hub, node: int, role: Role, threads: CpuThreads) -> Outcome:
        """Unpack the policy and the handler that `pack_setup` has packed."""
        self._name = f"{role} {node}"
        self._link = Link(hub, node)
        self._loaded_serial = -1
        self._load_seconds = 0.0
        self._log = _LogBuffer()
        logger.addHandler(self._log)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        torch.set_num_threads(threads.on_this_machine())
        return self._outcome_of(self._unpack, setup, node, role)

    def run(self, job: Parcel, weights: Weights) -> Outcome:
        """Do a job with `weights`, or with newer ones if they have arrived."""
        return self._outcome_of(self._run, job, weights)

    def close(self) -> None:
        self._handler.close()
        self._policy.close()

    def _unpack(self, setup: Parcel, node: int, role: Role) -> None:
        self._policy, self._handler, registered = setup.open()
        for registry, entries in zip(_REGISTRIES, registered, strict=True):
            for name, entry in entries.items():
                registry.register_module(name, force=True)(entry)
        task.router.is_active = True
        task.router.node_id = node
        task.start().add_role(role)

    def _run(self, job: Parcel, weights: Weights) -> Any:
        self._load_newest(weights)
        if task.has_role(Role.COLLECTOR) and not isinstance(self._policy.engine, _UpdatingEngine):
            self._policy.engine = _UpdatingEngine(self._policy.engine, self._load_newest)
        return self._handler.run(job.open())

    def _load_newest(self, *given: Weights) -> None:
        """Load the newest of the given weights and those in the channel, unless the policy has them."""
        candidates = [*given, *self._link.take(WEIGHTS)]
        newest = max(candidates, key=lambda weights: weights.serial, default=None)
        if newest is None or newest.serial <= self._loaded_serial:
            return
        began = time.perf_counter()
        newest.load_into(self._policy, self._policy.cfg.distributed.timeout_s)
        self._loaded_serial = newest.serial
        self._load_seconds = time.perf_counter() - began

    def _outcome_of(self, method: Callable[..., Any], *arguments: Any) -> Outcome:
        value: bytes | Failure
        try:
            value = cloudpickle.dumps(method(*arguments))
        except (Exception, SystemExit) as error:
            value = Failure.of(error, self._name)
        return Outcome(value, self._log.take(), self._load_seconds)


class _UpdatingEngine:
    """An engine that looks for new weights before each of its steps, so they change between two tokens of a reply."""

    def __init__(self, engine: Engine, load_new_weights: Callable[[], None]) -> None:
        self._engine = engine
        self._load_new_weights = load_new_weights

    def step(self) -> Any:
        self._load_new_weights()
        return self._engine.step()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._records.append((record.levelno, record.getMessage()))

    def take(self) -> list[tuple[int, str]]:
        records = self._records
        self._records = []
        return records


def pack_setup(policy: LLMPolicy, settings: DistributedConfig, handler: JobHandler) -> Parcel:
    """Pickle what a worker needs. Wherever `handler` refers to the policy, the worker gets an unloaded one."""
    if "rollout" in vars(policy):
        raise InputError("A collector cannot use a policy.rollout that was assigned. Override it in a subclass.")
    # Left to itself, a worker might choose another dtype than the learner.
    cfg = sampling_config(policy.cfg, settings).replace({"model.frozen_dtype": policy.frozen_dtype})

    class WithUnloadedPolicy(Pickler):
        def reducer_override(self, value: Any) -> Any:
            if value is not policy:
                return super().reducer_override(value)
            arguments = type(policy), cfg, policy.tokenizer.chat_template
            return _unloaded_policy, arguments, _subclass_attributes(policy, cfg) or None

    registered = [{name: registry.get(name) for name in registry} for registry in _REGISTRIES]
    return pack(
        (policy, handler, registered),
        "An environment, tool, reward or middleware",
        "Define it in a module or a file of its own, or let it open such things when it is first called.",
        WithUnloadedPolicy,
    )


def sampling_config(cfg: Config, settings: DistributedConfig) -> Config:
    """The config of a policy that never trains, and only takes on another's weights."""
    return cfg.replace(
        {
            "distributed": settings,
            "distributed.learners": 1,
            "train.schedule": "constant",
            "algorithm": AlgorithmConfig(),  # The learner's loss may be registered only there.
            "model.device": cfg.model.device.partition(":")[0],  # Ray shows each process only its own GPUs.
        }
    )


def _subclass_attributes(policy: LLMPolicy, cfg: Config) -> dict[str, Any]:
    """The attributes of `policy` that a plain `LLMPolicy` does not have."""
    plain = set(dir(LLMPolicy(cfg)))
    return {name: value for name, value in vars(policy).items() if name not in plain}


def _unloaded_policy(cls: type[LLMPolicy], cfg: Config, chat_template: Any) -> LLMPolicy:
    """A policy of a subclass, made without that subclass's constructor, whose arguments are not known."""
    policy = object.__new__(cls)
    LLMPolicy.__init__(policy, cfg)
    policy.tokenizer.chat_template = chat_template
    return policy
