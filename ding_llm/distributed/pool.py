"""Workers that take jobs in order and follow the learner's weights. One that dies is replaced, and its job redone."""

import itertools
import os
import pickle
import queue
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.placement import learner_gpus, learner_session, sampler_count, sampler_gpus
from ding_llm.cluster.scheduling import address_among_machines, processes_per_node, spread_actor_class
from ding_llm.config import Config
from ding_llm.errors import InputError, first_line
from ding_llm.framework import Role
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.engine import WeightsLost
from ding_llm.rollout.engines import engine_dtype

from .channels.link import Hub
from .channels.updates import LEARNER_NODE, UpdateSender
from .publisher import Publisher, WeightSource
from .worker import CpuThreads, JobHandler, Outcome, Resources, Worker, pack_job, pack_setup

_CLOSE_TIMEOUT_S = 10
_POLL_S = 0.1
# A worker loses its weights when vLLM starts again, or when an update is cut short.
_MAX_LOSSES = 5


@dataclass(order=True)
class _QueuedJob:
    """Sorted by number, so that a job which is put back is the next to be taken."""

    number: int
    job: Parcel | None = field(default=None, compare=False)
    """None ends the thread that takes it."""
    future: Future[Any] = field(default_factory=Future, compare=False)
    losses: int = field(default=0, compare=False)
    """How often it has found its worker without weights."""


class WorkerPool:
    """`size` Ray actors, which each run a copy of `handler` on the jobs that are submitted.

    One thread of the learner's process serves each worker, so jobs are handed out while the learner trains.
    Call `publish_weights` before the first `submit`.
    """

    def __init__(self, cfg: Config, policy: LLMPolicy, role: Role, size: int, handler: JobHandler) -> None:
        if not isinstance(policy, LLMPolicy):
            raise InputError(f"A {role} of its own needs an LLMPolicy. For other policies, use Parallel.runner.")
        self.restarts = 0
        self._load_seconds = 0.0
        self._policy = policy
        self._role = role
        self._settings = cfg.distributed
        self._handler = handler
        self._setup = pack_setup(policy, self._settings, handler)

        self._jobs: queue.PriorityQueue[_QueuedJob] = queue.PriorityQueue()
        self._job_numbers = itertools.count(1)
        self._node_ids = itertools.count(LEARNER_NODE + 1)
        self._actors: dict[int, Any] = {}
        self._started_nodes: set[int] = set()
        self._busy_nodes: set[int] = set()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._first_error: Future[None] = Future()
        self._resources = ExitStack()
        try:
            self._start(size)
        except BaseException:
            self.close()
            raise

    # What the learner calls

    def publish_weights(self, source: WeightSource) -> None:
        """Give these weights to all jobs, also to those under way."""
        self._publisher.publish(source, self._policy.models.wants_adapter)

    @property
    def sync_seconds(self) -> float:
        """How long the last weights took from the learner into the engines."""
        return self._publisher.seconds + self._load_seconds

    def submit(self, job: Any, first: bool = False) -> Future[Any]:
        """Queue a job for the next free worker, with `first` ahead of all others. Wait for it with `results`."""
        number = next(self._job_numbers)
        queued = _QueuedJob(-number if first else number, pack_job(job, self._policy))
        self._jobs.put(queued)
        return queued.future

    def is_ready(self, future: Future[Any]) -> bool:
        """Whether `results` would return or raise at once."""
        if not self._first_error.done():
            self._publisher.catch_up()
        return future.done() or self._first_error.done()

    def results(self, futures: Sequence[Future[Any]]) -> list[Any]:
        """Wait for these jobs, and meanwhile serve the workers that lack weights. Raises once any job has failed."""
        for future in futures:
            while not self.is_ready(future):
                wait([future, self._first_error], _POLL_S, FIRST_COMPLETED)
        self._check()
        return [future.result() for future in futures]

    def is_up_to_date(self) -> bool:
        """Whether the workers' copies of the handler and the config are what they would be sent now."""
        return pack_setup(self._policy, self._settings, self._handler).data == self._setup.data

    def close(self) -> None:
        """Let idle workers close their handler, kill all, and leave Ray."""
        with self._resources:
            with self._lock:
                self._is_closed = True
                actors = dict(self._actors)
            closing = [actor.close.remote() for node, actor in actors.items() if node not in self._busy_nodes]
            if closing:
                with suppress(Exception):  # They are killed next in any case.
                    self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_TIMEOUT_S)
            for node, actor in actors.items():
                self._ray.kill(actor)
                self._publisher.remove(node)
            for _ in self._threads:
                self._jobs.put(_QueuedJob(number=-sys.maxsize))
            for thread in self._threads:
                thread.join(_CLOSE_TIMEOUT_S)

    # Starting

    def _start(self, size: int) -> None:
        policy = self._policy
        settings, vllm, device = self._settings, policy.cfg.vllm, policy.device
        self._ray = self._resources.enter_context(learner_session(settings, vllm, device))
        self._hub = Hub(self._ray)
        self._resources.callback(self._hub.close)
        gpus = sampler_gpus(settings, vllm, device)
        dtype = engine_dtype(policy.cfg, device)
        sender = UpdateSender(self._hub, device, address_among_machines(self._ray), settings.timeout_s)
        self._publisher = Publisher(self._hub, sender, dtype, self._check)
        self._resources.callback(self._publisher.close)
        self._actor_class = spread_actor_class(self._ray, Worker, gpus)
        self._worker_resources = Resources(self._divide_cores(), gpus, dtype)

        # An engine that starts measures its GPU's free memory, so nothing else may be loading there.
        shares_gpus = device.type == "cuda" and (gpus < 1 or learner_gpus(settings, device) < 1)
        if shares_gpus:
            policy.sampler_weights()
        elif policy.cfg.distributed.learners > 1:  # Workers are spread, and would take the GPUs beside the learner's.
            from ding_llm.policies.learner.sharding.team import team_for

            team_for(policy.cfg, device)
        first_starts: list[Future[None]] = [Future() for _ in range(size)]
        for first_start in first_starts:
            thread = threading.Thread(target=self._serve, args=(first_start,), name="ding-pool", daemon=True)
            thread.start()
            self._threads.append(thread)
            if shares_gpus:
                self.results([first_start])
        policy.sampler_weights()  # Loads the learner's model while the workers start.
        self.results(first_starts)

    def _check(self) -> None:
        if self._first_error.done():
            self._first_error.result()

    def _divide_cores(self) -> CpuThreads:
        """Divide each machine's cores among the processes that work at the same time. The learner may be one."""
        settings = self._settings
        learner_overlaps = settings.max_staleness > 0 or settings.evaluator
        processes = sampler_count(settings)
        if learner_overlaps:
            processes += settings.learners
        now = torch.get_num_threads()
        threads = CpuThreads(now if "OMP_NUM_THREADS" in os.environ else None, processes_per_node(self._ray, processes))
        if learner_overlaps and self._policy.device.type != "cuda":
            self._resources.callback(torch.set_num_threads, now)
            torch.set_num_threads(min(now, threads.on_this_machine()))
        return threads

    # What each worker's thread does

    def _serve(self, first_start: Future[None]) -> None:
        """Start a worker and feed it jobs. If it dies, start another. Any other error is kept for `results`."""
        exceptions = self._ray.exceptions
        try:
            while True:
                with self._lock:
                    if self._is_closed:
                        return
                    node = next(self._node_ids)
                    actor = self._actors[node] = self._actor_class.remote()
                try:
                    arguments = self._setup, self._hub, node, self._role, self._worker_resources
                    gpu = self._call(node, actor.start, *arguments, is_replacement=first_start.done())
                    with self._lock:
                        if self._is_closed:
                            return
                        self._started_nodes.add(node)
                        self._publisher.add(node, actor, gpu)
                    if not first_start.done():
                        first_start.set_result(None)
                    self._run_jobs(node, actor)
                    return
                except (exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.ObjectLostError) as error:
                    self._remove_dead(node, error)
        except BaseException as error:
            with self._lock:
                if not self._first_error.done():
                    self._first_error.set_exception(error)

    def _run_jobs(self, node: int, actor: Any) -> None:
        while True:
            self._publisher.wait_until_served(node)
            queued = self._jobs.get()
            if queued.job is None:
                return
            self._publisher.wait_until_served(node)  # It may have fallen behind while it was idle.
            try:
                queued.future.set_result(self._call(node, actor.run, queued.job, self._publisher.adapter))
            except WeightsLost:
                queued.losses += 1
                if queued.losses > _MAX_LOSSES:
                    raise
                logger.warning("The %s %d needs the weights again, and its job is redone.", self._role, node)
                self._publisher.mark_behind(node)
                self._jobs.put(queued)
            except BaseException:
                self._jobs.put(queued)
                raise

    def _call(self, node: int, method: Any, *arguments: Any, is_replacement: bool = False) -> Any:
        """Call a worker's method and wait. A replacement may wait for a free GPU while another worker lives."""
        timeout = self._settings.timeout_s
        self._busy_nodes.add(node)
        reference = method.remote(*arguments)
        while not self._ray.wait([reference], timeout=timeout, fetch_local=False)[0]:
            if not (is_replacement and self._started_nodes):
                raise TimeoutError(
                    f"The {self._role} {node} has not answered in distributed.timeout_s={timeout:g}. "
                    "It hangs, or Ray has no free GPU for it. If it is only slow, raise that."
                )
            others = len(self._started_nodes)
            logger.warning("Ray has no place for a new %s yet. The other %d go on.", self._role, others)
        outcome: Outcome = self._ray.get(reference, timeout=timeout)
        self._busy_nodes.discard(node)
        for level, message in outcome.logs:
            logger.log(level, "%s %d: %s", self._role.capitalize(), node, message)
        if isinstance(outcome.value, Failure):
            raise outcome.value.error()
        self._load_seconds = outcome.load_seconds or self._load_seconds
        return pickle.loads(outcome.value)

    def _remove_dead(self, node: int, cause: Exception) -> None:
        """Forget a worker that has died. Raises if no more may be started."""
        with self._lock:
            if self._is_closed:
                return
            self._ray.kill(self._actors.pop(node))
            self._started_nodes.discard(node)
            self._publisher.remove(node)
            self.restarts += 1
            if self.restarts > self._settings.max_restarts:
                raise RuntimeError(
                    f"The {self._role} {node} died, and distributed.max_restarts={self._settings.max_restarts} "
                    f"replacements are used up. Ray says:\n{cause}"
                )
        logger.warning("The %s %d died, so a new one takes over its work. %s", self._role, node, first_line(cause))
