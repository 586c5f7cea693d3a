"""Workers that take jobs in order and follow the learner's weights. One that dies is replaced, and its job redone."""

import itertools
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from ding_llm._core.log import logger
from ding_llm._core.shipping import pack
from ding_llm.cluster.connection import Failure, per_node, share_of_cores, spread
from ding_llm.cluster.placement import learner_session, sampler_gpus
from ding_llm.config import Config
from ding_llm.errors import InputError, first_line
from ding_llm.framework import Role
from ding_llm.framework.mail import post, start_hub
from ding_llm.policies import LLMPolicy

from .weights import Weights
from .worker import WEIGHTS, Outcome, Worker, pack_work

_CLOSING_S = 10


class Pool:
    """A thread of the learner's serves each worker, so jobs are handed out while it trains."""

    def __init__(self, cfg: Config, policy: LLMPolicy, role: Role, size: int, work: Callable[[Any], Any]) -> None:
        if not isinstance(policy, LLMPolicy):
            raise InputError(f"A {role} of its own needs an LLMPolicy. For other policies, use Parallel.runner.")
        self._policy, self._role, self._settings = policy, role, cfg.distributed
        self._pack = partial(pack_work, policy, self._settings, work)
        self._parcel = self._pack()
        self.restarts = 0
        self.publish_seconds = self.load_seconds = 0.0
        self.weights: Weights | None = None
        self._jobs: queue.PriorityQueue[tuple[int, Any]] = queue.PriorityQueue()
        self._numbers, self._nodes = itertools.count(), itertools.count(1)
        self._actors: dict[int, Any] = {}
        self._busy: set[int] = set()
        self._started: set[int] = set()
        self._threads: list[threading.Thread] = []
        self._lock, self._closed = threading.Lock(), False
        self._broken: Future[None] = Future()
        self._resources = ExitStack()
        try:
            self._start(size)
        except BaseException:
            self.close()
            raise

    def publish(self) -> None:
        """Offer the policy's weights. Collectors take them on in the middle of a job."""
        state, began = self._policy.sampler_weights(), time.perf_counter()
        self.weights = Weights.put(self._policy.version, state)
        if self._role == Role.COLLECTOR:
            post(self._hub, list(self._actors), 0, WEIGHTS, self.weights, replaces=True)
        self.publish_seconds = time.perf_counter() - began

    def submit(self, job: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        self._jobs.put((next(self._numbers), (pack(job, "A problem", "Keep its row to plain data."), answer)))
        return answer

    def is_current(self) -> bool:
        """Whether the workers' copy of the work is what they would be sent now."""
        return self._pack().data == self._parcel.data

    def is_settled(self, answer: Future[Any]) -> bool:
        return answer.done() or self._broken.done()

    def results(self, answers: Sequence[Future[Any]]) -> list[Any]:
        """Waits for them. Raises as soon as any job of the pool has failed."""
        while not self._broken.done() and (waiting := [each for each in answers if not each.done()]):
            wait([*waiting, self._broken], return_when=FIRST_COMPLETED)
        if self._broken.done():
            self._broken.result()
        return [each.result() for each in answers]

    def close(self) -> None:
        with self._resources:
            with self._lock:
                self._closed, actors = True, dict(self._actors)
            if idle := [actor.close.remote() for node, actor in actors.items() if node not in self._busy]:
                with suppress(Exception):  # They are killed next in any case.
                    self._ray.wait(idle, num_returns=len(idle), timeout=_CLOSING_S)
            for actor in actors.values():
                self._ray.kill(actor)
            for _ in self._threads:
                self._jobs.put((-1, None))
            for thread in self._threads:
                thread.join(_CLOSING_S)
            self.weights = None

    def _start(self, size: int) -> None:
        settings, device = self._settings, self._policy.device
        gpus, on_gpus = sampler_gpus(settings, self._policy.cfg.vllm, device), device.type == "cuda"
        self._ray = ray = self._resources.enter_context(learner_session(settings, self._policy.cfg.vllm, device))
        self._hub = start_hub(ray)
        self._resources.callback(ray.kill, self._hub)
        self._kind = spread(ray, Worker, gpus)
        overlaps = settings.max_staleness > 0 or settings.evaluator
        busy = settings.collectors + settings.evaluator + overlaps * settings.learners
        sharers, given = per_node(ray, busy), "OMP_NUM_THREADS" in os.environ
        self._cores = partial(int, torch.get_num_threads()) if given else partial(share_of_cores, sharers)
        if overlaps and not on_gpus:
            self._resources.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(torch.get_num_threads(), self._cores()))
        ready: list[Future[None]] = [Future() for _ in range(size)]
        for each in ready:
            self._threads.append(threading.Thread(target=self._serve, args=(each,), name="ding-pool", daemon=True))
            self._threads[-1].start()
        self.publish()  # Loads the learner's model while the workers start.
        self.results(ready)

    def _serve(self, ready: Future[None]) -> None:
        errors = self._ray.exceptions
        try:
            while True:
                with self._lock:
                    if self._closed:
                        return
                    node = next(self._nodes)
                    self._actors[node] = actor = self._kind.remote()
                try:
                    arguments = self._parcel, self._hub, node, self._role, self._cores
                    self._call(node, actor.start, *arguments, is_spare=ready.done())
                    self._started.add(node)
                    if not ready.done():
                        ready.set_result(None)
                    return self._work(node, actor)
                except (errors.RayActorError, errors.OutOfMemoryError, errors.ObjectLostError) as error:
                    self._replace(node, error)
        except BaseException as error:
            with self._lock:
                if not self._broken.done():
                    self._broken.set_exception(error)

    def _work(self, node: int, actor: Any) -> None:
        while (item := self._jobs.get())[1] is not None:
            job, answer = item[1]
            try:
                answer.set_result(self._call(node, actor.run, job, self.weights))
            except BaseException:
                self._jobs.put(item)
                raise

    def _call(self, node: int, method: Any, *arguments: Any, is_spare: bool = False) -> Any:
        """A spare may wait for a free GPU for as long as another worker lives."""
        self._busy.add(node)
        answer = method.remote(*arguments)
        while not self._ray.wait([answer], timeout=self._settings.timeout_s, fetch_local=False)[0]:
            if not (is_spare and self._started):
                raise TimeoutError(
                    f"The {self._role} {node} has not answered in distributed.timeout_s={self._settings.timeout_s:g}. "
                    "It hangs, or Ray has no free GPU for it. If it is only slow, raise that."
                )
            logger.warning("Ray has no place for a new %s yet. The other %d go on.", self._role, len(self._started))
        outcome: Outcome = self._ray.get(answer, timeout=self._settings.timeout_s)
        self._busy.discard(node)
        for level, message in outcome.logs:
            logger.log(level, "%s %d: %s", self._role.capitalize(), node, message)
        if isinstance(outcome.value, Failure):
            raise outcome.value.error()
        self.load_seconds = outcome.load_seconds or self.load_seconds
        return pickle.loads(outcome.value)

    def _replace(self, node: int, cause: Exception) -> None:
        with self._lock:
            if self._closed:
                return
            self._ray.kill(self._actors.pop(node))
            self._started.discard(node)
            self.restarts += 1
            if self.restarts > self._settings.max_restarts:
                raise RuntimeError(
                    f"The {self._role} {node} died, and distributed.max_restarts={self._settings.max_restarts} "
                    f"replacements are used up. Ray says:\n{cause}"
                )
        logger.warning("The %s %d died, so a new one takes over its work. %s", self._role, node, first_line(cause))
