"""Starts the ranks, gives them their calls, and ends them all when one fails."""

import atexit
import gc
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from ding_llm._core.log import logger
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.placement import learner_gpus, learner_session, places_for_ranks
from ding_llm.cluster.rendezvous import Rendezvous, gpu_indices, listen, store_file
from ding_llm.cluster.scheduling import address_among_machines
from ding_llm.config import Config
from ding_llm.errors import InputError, first_line

from . import group
from .rank import Rank

# Each rank's number, with its result or its exception.
_Answers: TypeAlias = SimpleQueue[tuple[int, Any]]
# For Ray to report a death that gloo has noticed, and for rank 0 to come out of its last call.
_GRACE_S = 10.0

_lock = threading.RLock()
_team: "Team | None" = None


def team_for(cfg: Config, device: torch.device) -> "Team":
    """The process's team, started if need be. Its policies share it, as FSDP needs torch's default process group."""
    global _team
    with _lock:
        if _team and not _team.ended and _team.shape != _shape(cfg, device):
            gc.collect()
            if _team.models:
                raise InputError(
                    f"Another policy of this process is sharded over {_team.size} ranks on {_team.device}. "
                    "close() it, or give both the same model.device and `distributed` keys."
                )
            _team.end()
        if not _team or _team.ended:
            _team = Team(cfg, device)
        _team.timeout_s = cfg.distributed.timeout_s
        return _team


class Team:
    """The ranks of a sharded learner.

    Rank 0 works in a thread, so that the caller never waits inside a collective, and sees Ctrl-C or a fault at once.
    A call that the caller has stopped waiting for still runs to its end on all ranks, which keeps them in step.
    """

    def __init__(self, cfg: Config, device: torch.device) -> None:
        if dist.is_initialized():
            raise InputError(
                "This process is in a torch.distributed group already. distributed.learners starts its own ranks: "
                "run the script with plain `python`, not with torchrun."
            )
        self.shape = _shape(cfg, device)
        self.device = device
        self.size = cfg.distributed.learners
        self.timeout_s = cfg.distributed.timeout_s
        self.models: set[int] = set()
        self.gpus_here: list[int] = []
        """The ranks' GPUs that this process sees, with rank 0's first."""
        self.ended: str | None = None
        """Why the team has ended, once it has."""
        self._numbers = itertools.count()
        self._jobs: SimpleQueue[tuple[list[tuple[Any, ...]], _Answers] | None] = SimpleQueue()
        self._resources = ExitStack()
        try:
            self._start(cfg)
        except BaseException:
            self.end()
            raise

    def call(
        self, model: int | None, method: str, *common: Any, per_rank: Sequence[Any] | None = None, alone: bool = False
    ) -> list[Any]:
        """Call a method on every rank, and return their results. `per_rank` gives each its own first argument.

        A failure ends the team, unless the ranks work `alone`: with no collective in which others would be left.
        """
        if self.ended:
            raise RuntimeError(
                f"The learner's ranks have ended, and their weights with them: {self.ended}\n"
                "Load a checkpoint with load_state_dict, or make a new policy."
            )
        if per_rank:
            requests = [(model, method, argument, *common) for argument in per_rank]
        else:
            requests = [(model, method, *common)] * self.size
        answers = self._submit(requests)
        results: dict[int, Any] = {}
        deadline = time.monotonic() + self.timeout_s
        while len(results) < self.size:
            try:
                rank, result = answers.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                late = ", ".join(str(rank) for rank in range(self.size) if rank not in results)
                message = (
                    f"The learner got no answer in distributed.timeout_s={self.timeout_s:g} from these ranks: {late}. "
                    "One of them hangs, or Ray has no free GPU for it. If it is only slow, raise that."
                )
                raise self._failed(TimeoutError(message)) from None
            if isinstance(result, RankDiedError) or (isinstance(result, BaseException) and not alone):
                raise self._failed(_root_cause(result, answers))
            results[rank] = result
        ordered = [results[rank] for rank in range(self.size)]
        for result in ordered:
            if isinstance(result, BaseException):
                raise result
        return ordered

    def add(self) -> int:
        """The number for a new model."""
        number = next(self._numbers)
        self.models.add(number)
        return number

    def drop(self, model: int) -> None:
        """Free a model, without waiting: the garbage collector may call this anywhere."""
        self.models.discard(model)
        if not self.ended:
            self._submit([(None, "drop", model)] * self.size)

    def end(self, reason: str = "They were closed.") -> None:
        with _lock:
            self.ended = self.ended or reason
            self._resources.close()

    def _start(self, cfg: Config) -> None:
        settings = cfg.distributed
        stack = self._resources
        on_gpus = self.device.type == "cuda"
        gpus = learner_gpus(settings, self.device)
        if on_gpus and not gpus:
            raise InputError("Ray hides all GPUs from a rank that has none. Set distributed.gpus_per_learner above 0.")
        logger.info("Starting %d more rank(s) of the learner.", self.size - 1)
        ray = stack.enter_context(learner_session(settings, cfg.vllm, self.device))
        atexit.register(self.end)  # After Ray's own, so as to run before it.
        stack.callback(atexit.unregister, self.end)
        address: str | tuple[str, int] = stack.enter_context(store_file())
        threads = torch.get_num_threads()

        thread = threading.Thread(target=self._serve, args=(threads,), name="ding-rank-0", daemon=True)
        self._own = Rank(0, self.device)
        self._actors = []
        thread.start()
        stack.callback(thread.join, _GRACE_S)
        stack.callback(self._jobs.put, None)
        places = stack.enter_context(places_for_ranks(ray, self.size - 1, gpus, self.timeout_s))
        for number, place in enumerate(places, 1):
            # Ray shows each actor only its own GPU.
            actor = ray.remote(**place)(Rank).remote(number, torch.device(self.device.type))
            self._actors.append(actor)
            stack.callback(_kill, ray, actor)
        stack.callback(group.abort)

        hosts, gpu_ids = zip(*self.call(None, "locate"), strict=True)
        self.gpus_here = gpu_indices(gpu_ids) if on_gpus else []
        has_own_gpus = on_gpus and len(set(gpu_ids)) == self.size
        if on_gpus and not has_own_gpus:
            logger.warning("Some ranks of the learner share a GPU, which NCCL refuses. They use gloo, which is slow.")
        # Also for ranks of one machine: NCCL keeps to its first network, and collectors may be on other machines.
        if address_among_machines(ray):
            self._store = listen(hosts[0])
            stack.callback(delattr, self, "_store")
            address = hosts[0], self._store.port
        rendezvous = Rendezvous(self.size, "nccl" if has_own_gpus else "gloo", self.timeout_s, address)
        self.call(None, "join", rendezvous, per_rank=[max(threads // hosts.count(host), 1) for host in hosts])

    def _submit(self, requests: list[tuple[Any, ...]]) -> _Answers:
        answers: _Answers = SimpleQueue()
        self._jobs.put((requests, answers))
        return answers

    def _serve(self, threads: int) -> None:
        while self._run(self._jobs.get()):
            pass
        torch.set_num_threads(threads)  # This thread's share had become the default of new ones.
        self._own.leave()

    def _run(self, job: tuple[list[tuple[Any, ...]], _Answers] | None) -> bool:
        if job is None:
            return False
        requests, answers = job
        try:
            if self.ended:  # A call to Ray would start it again.
                raise RuntimeError(f"The learner's ranks have ended: {self.ended}")
            for rank, actor in enumerate(self._actors, 1):
                actor.answer.remote(*requests[rank]).future().add_done_callback(partial(_relay, rank, answers))
            answers.put((0, self._own.call(*requests[0])))
        except BaseException as error:
            answers.put((0, error))
        return True

    def _failed(self, error: BaseException) -> BaseException:
        self.end(first_line(error))
        return error


class RankDiedError(RuntimeError):
    """A rank's process is gone."""


def _shape(cfg: Config, device: torch.device) -> tuple[Any, ...]:
    return device, cfg.distributed.learners, cfg.distributed.address, cfg.distributed.gpus_per_learner


def _relay(rank: int, answers: _Answers, done: Future[Any]) -> None:
    error = done.exception()
    if error is not None:
        answers.put((rank, RankDiedError(f"Rank {rank} of the learner died. Ray says:\n{error}")))
    else:
        result = done.result()
        answers.put((rank, result.error() if isinstance(result, Failure) else result))


def _root_cause(error: BaseException, answers: _Answers) -> BaseException:
    """The error to raise. gloo may report a broken connection before Ray says whose death broke it."""
    is_from_backend = any(word in str(error).lower() for word in ("gloo", "nccl"))
    if isinstance(error, RankDiedError) or not is_from_backend:
        return error
    deadline = time.monotonic() + _GRACE_S
    while True:
        try:
            _, result = answers.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            return error
        if isinstance(result, RankDiedError):
            return result


def _kill(ray: Any, actor: Any) -> None:
    if ray.is_initialized():  # The program may have ended its own connection.
        ray.kill(actor)
