"""Gets a policy's weights to the workers of a pool, and knows which of them lack them.

Nobody keeps a copy of a whole model. So a worker that has started late or lost them gets the weights anew, whenever the
learner next calls the pool. They are read only then, on the learner's own thread, and never while it trains.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from .channels import WEIGHTS
from .channels.broadcast import BrokenGroupError
from .channels.link import Hub, Message
from .channels.updates import LEARNER_NODE, UpdateSender
from .channels.weights import Weights

# For Ray to report a death that has broken an update.
_GRACE_S = 20.0
_POLL_S = 0.1


class WeightSource(Protocol):
    """An `LLMPolicy`, or one version of its weights."""

    @property
    def version(self) -> int: ...

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    def sampler_weights(self) -> Mapping[str, Tensor]: ...


class Publisher:
    def __init__(self, hub: Hub, sender: UpdateSender, dtype: torch.dtype, check_pool: Callable[[], None]) -> None:
        """`check_pool` raises if a job has failed."""
        self.adapter: Weights | None = None
        """With LoRA, what was published last. It also goes with each job, so no worker lacks it."""
        self.seconds = 0.0
        """How long the last call of `publish` took."""
        self._hub = hub
        self._sender = sender
        self._dtype = dtype
        self._check_pool = check_pool
        self._policy: WeightSource | None = None
        self._actors: dict[int, Any] = {}
        self._gpus: dict[int, str | None] = {}
        self._behind: set[int] = set()
        self._changed = threading.Condition()

    # What the learner calls

    def publish(self, policy: WeightSource, is_adapter: bool) -> None:
        """Give all workers these weights, also in the middle of a job. For a whole model, wait until they have them."""
        began = time.perf_counter()
        if is_adapter:
            with policy.lock:
                self.adapter = Weights.of(policy)
            self._hub.send(list(self._actors), Message(LEARNER_NODE, WEIGHTS, self.adapter))
        else:
            with self._changed:
                self._policy = policy
                self._behind = set(self._actors)
            self.catch_up()
        self.seconds = time.perf_counter() - began

    def catch_up(self) -> None:
        """Send a whole model to the workers that lack it. If one dies meanwhile, the others get it again."""
        while self._policy and self._behind:
            with self._changed:
                gpus = {node: self._gpus[node] for node in sorted(self._behind)}
            if gpus and self._send(self._policy, gpus):
                with self._changed:
                    self._behind -= gpus.keys()
                    self._changed.notify_all()

    def close(self) -> None:
        self.adapter = self._policy = None
        self._sender.close()

    # What each worker's thread calls

    def add(self, node: int, actor: Any, gpu: str | None) -> None:
        with self._changed:
            self._actors[node] = actor
            self._gpus[node] = gpu
            self.mark_behind(node)

    def remove(self, node: int) -> None:
        with self._changed:
            self._actors.pop(node, None)
            self._behind.discard(node)
            self._changed.notify_all()

    def mark_behind(self, node: int) -> None:
        with self._changed:
            if self._policy and node in self._actors:
                self._behind.add(node)

    def wait_until_served(self, node: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: node not in self._behind)

    # One attempt

    def _send(self, policy: WeightSource, gpus: dict[int, str | None]) -> bool:
        """Returns False if one of these workers has died."""
        checks: dict[int, Future[Any] | None] = dict.fromkeys(gpus)
        try:
            with policy.lock:
                weights = policy.sampler_weights()
                self._sender.send(policy.version, weights, self._dtype, gpus, lambda: self._has_lost_one(checks))
            return True
        except BrokenGroupError as error:
            deadline = time.monotonic() + _GRACE_S
            while not self._has_lost_one(checks):
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"The weights cannot be sent to the workers: {error}\n"
                        "Between machines, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to their common network."
                    ) from None
                time.sleep(_POLL_S)
            return False

    def _has_lost_one(self, checks: dict[int, Future[Any] | None]) -> bool:
        """Whether one of these workers has died. Raises if one has failed. Only a call to it shows that it is dead."""
        self._check_pool()
        for node, check in checks.items():
            if check and check.done():
                if check.exception():
                    self.remove(node)
                elif failure := check.result():
                    raise failure.error()
            if (actor := self._actors.get(node)) is None:
                return True
            if check is None or check.done():
                checks[node] = actor.check.remote().future()
        return False
