"""Workers that take jobs in order and follow the learner's weights. One that dies is replaced, and its job redone."""

import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel, pack
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.placement import learner_session, sampler_count, sampler_gpus
from ding_llm.cluster.scheduling import processes_per_node, spread_actor_class
from ding_llm.config import Config
from ding_llm.errors import InputError, first_line
from ding_llm.framework import Role
from ding_llm.policies import LLMPolicy

from .channels import WEIGHTS
from .channels.link import Hub, Message
from .channels.weights import Weights
from .worker import CpuThreads, JobHandler, Outcome, Worker, pack_setup

_CLOSE_TIMEOUT_S = 10
_LEARNER_NODE = 0


@dataclass(order=True)
class _QueuedJob:
    """Sorted by number, so that a job which is put back is the next to be taken."""

    number: int
    job: Parcel | None = field(default=None, compare=False)
    """None ends the thread that takes it."""
    future: Future[Any] = field(default_factory=Future, compare=False)


class WorkerPool:
    """`size` Ray actors, which each run a copy of `handler` on the jobs that are submitted.

    One thread of the learner's process serves each worker, so jobs are handed out while the learner trains.
    """

    def __init__(self, cfg: Config, policy: LLMPolicy, role: Role, size: int, handler: JobHandler) -> None:
        if not isinstance(policy, LLMPolicy):
            raise InputError(f"A {role} of its own needs an LLMPolicy. For other policies, use Parallel.runner.")
        self.weights: Weights | None = None
        """Those that were published last."""
        self.restarts = 0
        self.publish_seconds = 0.0
        self.load_seconds = 0.0
        self._policy = policy
        self._role = role
        self._settings = cfg.distributed
        self._handler = handler
        self._setup = pack_setup(policy, self._settings, handler)

        self._jobs: queue.PriorityQueue[_QueuedJob] = queue.PriorityQueue()
        self._job_numbers = itertools.count()
        self._node_ids = itertools.count(_LEARNER_NODE + 1)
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

    def publish_weights(self) -> None:
        """Give the policy's weights to all later jobs. Collectors also take them on in the middle of a job."""
        state = self._policy.sampler_weights()
        began = time.perf_counter()
        self.weights = Weights.put(self._policy.version, state)
        if self._role == Role.COLLECTOR:
            self._hub.send(list(self._actors), Message(_LEARNER_NODE, WEIGHTS, self.weights))
        self.publish_seconds = time.perf_counter() - began

    def submit(self, job: Any) -> Future[Any]:
        """Queue a job for the next free worker. Wait for it with `results`."""
        queued = _QueuedJob(next(self._job_numbers), pack(job, "A problem", "Keep its row to plain data."))
        self._jobs.put(queued)
        return queued.future

    def is_ready(self, future: Future[Any]) -> bool:
        """Whether `results` would return or raise at once."""
        return future.done() or self._first_error.done()

    def results(self, futures: Sequence[Future[Any]]) -> list[Any]:
        """Wait for these jobs. Raises as soon as any job of the pool has failed."""
        for future in futures:
            wait([future, self._first_error], return_when=FIRST_COMPLETED)
        if self._first_error.done():
            self._first_error.result()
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
            for actor in actors.values():
                self._ray.kill(actor)
            for _ in self._threads:
                self._jobs.put(_QueuedJob(number=-1))
            for thread in self._threads:
                thread.join(_CLOSE_TIMEOUT_S)
            self.weights = None

    # Starting

    def _start(self, size: int) -> None:
        settings, vllm, device = self._settings, self._policy.cfg.vllm, self._policy.device
        self._ray = self._resources.enter_context(learner_session(settings, vllm, device))
        self._hub = Hub(self._ray)
        self._resources.callback(self._hub.close)
        self._actor_class = spread_actor_class(self._ray, Worker, sampler_gpus(settings, vllm, device))
        self._cpu_threads = self._divide_cores()
        first_starts: list[Future[None]] = [Future() for _ in range(size)]
        for first_start in first_starts:
            thread = threading.Thread(target=self._serve, args=(first_start,), name="ding-pool", daemon=True)
            thread.start()
            self._threads.append(thread)
        self.publish_weights()  # Loads the learner's model while the workers start.
        self.results(first_starts)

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
                    arguments = self._setup, self._hub, node, self._role, self._cpu_threads
                    self._call(node, actor.start, *arguments, is_replacement=first_start.done())
                    self._started_nodes.add(node)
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
            queued = self._jobs.get()
            if queued.job is None:
                return
            try:
                queued.future.set_result(self._call(node, actor.run, queued.job, self.weights))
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
        self.load_seconds = outcome.load_seconds or self.load_seconds
        return pickle.loads(outcome.value)

    def _remove_dead(self, node: int, cause: Exception) -> None:
        """Forget a worker that has died. Raises if no more may be started."""
        with self._lock:
            if self._is_closed:
                return
            self._ray.kill(self._actors.pop(node))
            self._started_nodes.discard(node)
            self.restarts += 1
            if self.restarts > self._settings.max_restarts:
                raise RuntimeError(
                    f"The {self._role} {node} died, and distributed.max_restarts={self._settings.max_restarts} "
                    f"replacements are used up. Ray says:\n{cause}"
                )
        logger.warning("The %s %d died, so a new one takes over its work. %s", self._role, node, first_line(cause))
