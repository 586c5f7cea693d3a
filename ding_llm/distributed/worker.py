"""The process of a collector or of the evaluator, and what it is sent when it starts."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel, Pickler, pack
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.rendezvous import gpu_of
from ding_llm.cluster.scheduling import cores_per_process
from ding_llm.config import Config
from ding_llm.config.schema import AlgorithmConfig, DistributedConfig
from ding_llm.errors import InputError
from ding_llm.framework import Role, task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout import WORKFLOW

from .channels.link import Hub, Link
from .channels.updates import LEARNER_NODE
from .channels.weights import Weights
from .follower import Follower

# What a user has registered in the learner's process is registered in each worker too.
_REGISTRIES = (REWARD_FN, WORKFLOW)
_own_policy: LLMPolicy | None = None


class JobHandler(Protocol):
    """What a worker does with each job. Every worker has its own copy."""

    def load_reward_models(self) -> None: ...

    def run(self, job: Any) -> Any: ...

    def close(self) -> None: ...


class Outcome(NamedTuple):
    """A worker's answer to a call."""

    value: bytes | Failure
    """What the handler returned is pickled, as Ray would hand arrays over read-only."""
    logs: list[tuple[int, str]]
    """The levels and messages that were logged meanwhile, to appear in the learner's log."""
    load_seconds: float
    """How long the last adapter took to load. The learner does not wait for that."""


class CpuThreads(NamedTuple):
    """How many threads a process may compute with."""

    fixed: int | None
    """The user's choice, if there is one."""
    processes_per_node: int

    def on_this_machine(self) -> int:
        return self.fixed or cores_per_process(self.processes_per_node)


class Resources(NamedTuple):
    threads: CpuThreads
    gpus: float
    dtype: torch.dtype
    """That of the engine."""


class Worker:
    """A Ray actor with a policy of its own, which takes on the learner's weights."""

    def start(self, setup: Parcel, hub: Hub, node: int, role: Role, resources: Resources) -> Outcome:
        """Unpack the policy and the handler that `pack_setup` has packed, and start the engine. Gives its GPU."""
        self._name = f"{role} {node}"
        self._follower: Follower | None = None
        self._log = _LogBuffer()
        logger.addHandler(self._log)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        torch.set_num_threads(resources.threads.on_this_machine())
        return self._outcome_of(self._start, setup, hub, node, role, resources)

    def run(self, job: Parcel, adapter: Weights | None) -> Outcome:
        """Do a job with the newest weights, of which `adapter` may be."""
        return self._outcome_of(self._run, job, adapter)

    def check(self) -> Failure | None:
        """The error of the last update, if it had one."""
        error = self._follower.error if self._follower else None
        return Failure.of(error, self._name) if error else None

    def close(self) -> None:
        self._handler.close()
        self._policy.close()

    def _start(self, setup: Parcel, hub: Hub, node: int, role: Role, resources: Resources) -> str | None:
        global _own_policy
        self._policy, self._handler, registered = setup.open()
        _own_policy = self._policy
        for registry, entries in zip(_REGISTRIES, registered, strict=True):
            for name, entry in entries.items():
                registry.register_module(name, force=True)(entry)
        task.router.is_active = True
        task.router.node_id = node
        task.start().add_role(role)
        if self._policy.device.type == "cuda" and 0 < resources.gpus < 1:  # With 0, Ray shows it all GPUs.
            torch.cuda.set_per_process_memory_fraction(float(resources.gpus))
        models = self._policy.models
        models.engine_dtype = resources.dtype
        models.are_rounded = resources.dtype != torch.float32 and not models.wants_adapter
        self._handler.load_reward_models()  # First, as the engine takes the memory that is left.
        self._follower = Follower(self._policy, Link(hub, node, [LEARNER_NODE]), node)
        return gpu_of(self._policy.device)

    def _run(self, job: Parcel, adapter: Weights | None) -> Any:
        assert self._follower
        if adapter:
            self._follower.load_adapter(adapter)
        with self._follower.job():
            return self._handler.run(job.open())

    def _outcome_of(self, method: Callable[..., Any], *arguments: Any) -> Outcome:
        value: bytes | Failure
        try:
            value = cloudpickle.dumps(method(*arguments))
        except (Exception, SystemExit) as error:
            value = Failure.of(error, self._name)
        return Outcome(value, self._log.take(), self._follower.adapter_seconds if self._follower else 0.0)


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


def pack_job(job: Any, policy: LLMPolicy) -> Parcel:
    """Pickle a job. Wherever it refers to the policy, the worker gets its own."""

    class WithOwnPolicy(Pickler):
        def reducer_override(self, value: Any) -> Any:
            return (_workers_policy, ()) if value is policy else super().reducer_override(value)

    return pack(
        job,
        "A problem, or the environment or reward of an evaluation,",
        "Keep rows to plain data, and open a lock or a connection when it is first used.",
        WithOwnPolicy,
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


def _workers_policy() -> LLMPolicy | None:
    return _own_policy


def _unloaded_policy(cls: type[LLMPolicy], cfg: Config, chat_template: Any) -> LLMPolicy:
    """A policy of a subclass, made without that subclass's constructor, whose arguments are not known."""
    policy = object.__new__(cls)
    LLMPolicy.__init__(policy, cfg)
    policy.tokenizer.chat_template = chat_template
    return policy
