"""A process group of the learner and some workers, apart from torch's default one, which is the ranks'.

Each operation runs on a thread of its own, as NCCL may wait for ever for a process that has died. Whoever waits for it
can so give up, or be interrupted.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ding_llm.cluster.rendezvous import Rendezvous
from ding_llm.errors import first_line

_POLL_S = 0.1


class BrokenGroupError(RuntimeError):
    """A process has left the group, or cannot be reached."""


class Group:
    """One process's side of a group, in which the learner is rank 0."""

    def __init__(self, rendezvous: Rendezvous, name: str, rank: int, device: torch.device) -> None:
        self.name = name
        self.device = device if rendezvous.backend == "nccl" else torch.device("cpu")
        """Where the tensors that it carries must be."""
        self.is_closed = False
        self._rendezvous = rendezvous
        self._rank = rank
        self._timeout = rendezvous.backend_timeout
        self._backend: Any = None

    def meet(self) -> Future[None]:
        """Done once all processes have called this. The first call connects them."""
        token = torch.zeros(1, device=self.device)
        if self._backend is None:
            return _in_thread(lambda: self._connect(token))
        return _in_thread(lambda: self._backend.allreduce([token]).wait(self._timeout))

    def broadcast(self, buffer: Tensor) -> Future[None]:
        """Copy the learner's buffer into those of the others."""
        return _in_thread(lambda: self._backend.broadcast([buffer]).wait(self._timeout))

    def close(self) -> Future[None]:
        """Leave the group. Over gloo, that ends the operations of the others too. Over NCCL, each must close."""
        self.is_closed = True
        return _in_thread(self._disconnect)

    def _connect(self, token: Tensor) -> None:
        rendezvous = self._rendezvous
        store = dist.PrefixStore(self.name, rendezvous.store())
        with rendezvous.connecting():
            if rendezvous.backend == "nccl":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = self._timeout  # noqa: SLF001
                self._backend = dist.ProcessGroupNCCL(store, self._rank, rendezvous.size, options)
            else:
                self._backend = dist.ProcessGroupGloo(store, self._rank, rendezvous.size, self._timeout)
            if self.is_closed:
                self._disconnect()
            else:
                self._backend.allreduce([token]).wait(self._timeout)  # NCCL connects only now.

    def _disconnect(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()  # gloo ignores this, and closes its sockets when it is freed.


def finish(operation: Future[None], give_up: Callable[[], bool], timeout_s: float) -> None:
    """Wait for an operation of a group."""
    deadline = time.monotonic() + timeout_s
    while not wait([operation], _POLL_S).done:
        if give_up():
            raise BrokenGroupError("A process has left.")
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"A weight update has not gone on for distributed.timeout_s={timeout_s:g}. "
                "A collector or the evaluator hangs. If it is only slow, raise that."
            )
    operation.result()


def plan_groups(learner_gpu: str | None, gpus: Mapping[int, str | None]) -> list[tuple[str, list[int]]]:
    """The backend and the workers of each group, given each worker's GPU. NCCL refuses two processes on one GPU."""
    over_gloo = []
    over_nccl: list[dict[str, int]] = []
    for node, gpu in gpus.items():
        if learner_gpu is None or gpu is None or gpu == learner_gpu:
            over_gloo.append(node)
        elif with_room := [group for group in over_nccl if gpu not in group]:
            with_room[0][gpu] = node
        else:
            over_nccl.append({gpu: node})
    groups = [("nccl", list(group.values())) for group in over_nccl]
    return [*groups, ("gloo", over_gloo)] if over_gloo else groups


def _in_thread(operation: Callable[[], Any]) -> Future[None]:
    done: Future[None] = Future()

    def run() -> None:
        try:
            operation()
        except Exception as error:  # Its traceback would keep the group's sockets open.
            done.set_exception(BrokenGroupError(first_line(error)))
        else:
            done.set_result(None)

    threading.Thread(target=run, name="ding-broadcast", daemon=True).start()
    return done
