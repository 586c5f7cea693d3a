"""Keeps a worker's policy at the learner's weights.

They come in on a thread of their own, so the learner need not wait for a reward or an environment. Each call of the
engine holds the policy's lock, and so does an update, which thus falls between two tokens. The user's code holds no
lock, so once it has asked for `policy.model`, updates fall between two jobs.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from math import inf
from typing import Any

from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Completion, Engine
from ding_llm.rollout.engine import WeightsLost

from .channels import WEIGHTS
from .channels.broadcast import BrokenGroupError, Group
from .channels.link import Link
from .channels.updates import ArrivingUpdate, Update
from .channels.weights import Weights

# How long the engine waits for an update to take the lock. Python's locks are not fair.
_TURN_S = 0.1
# An update takes the GIL thousands of times, and would by default wait 5 ms each time for a reward that computes.
_SWITCH_INTERVAL_S = 1e-4


class Follower:
    def __init__(self, policy: LLMPolicy, link: Link, node: int) -> None:
        self.adapter_seconds = 0.0
        """How long the last adapter took to load."""
        self._policy = policy
        self._link = link
        self._node = node
        self._group: Group | None = None
        self._adapter_serial = -1
        self._fault: Exception | None = WeightsLost("No weights have arrived yet.")
        """What keeps the engine from sampling."""
        self._no_update_waits = threading.Event()
        self._no_update_waits.set()
        self._changed = threading.Condition(policy.lock)
        self._is_in_job = False
        self._user_has_model = False
        self._missed_model: WeightsLost | None = None
        """Why the user's code has not got `policy.model` in this job."""
        self._waiting_updates = 0
        policy.on_model_access = self._note_model_access
        policy.rollout_lock = nullcontext()
        policy.engine = _LockedEngine(policy.engine, self)
        threading.Thread(target=self._listen, name="ding-follower", daemon=True).start()

    @property
    def error(self) -> Exception | None:
        """What went wrong in the last update, unless to send the weights again would mend it."""
        return None if isinstance(self._fault, WeightsLost) else self._fault

    def load_adapter(self, adapter: Weights) -> None:
        """Load it, unless the policy has it or a newer one."""
        with self._turn():
            if adapter.serial <= self._adapter_serial:
                return
            began = time.perf_counter()
            try:
                adapter.load_into(self._policy, self._policy.cfg.distributed.timeout_s)
            except Exception as error:
                self._fault = error
                return
            self._fault = None
            self._adapter_serial = adapter.serial
            self.adapter_seconds = time.perf_counter() - began

    @contextmanager
    def job(self) -> Iterator[None]:
        """Begins after the updates that have waited for the last job. Raises if the last one did not succeed."""
        self._no_update_waits.wait(_TURN_S)
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting_updates)
            if self._fault:
                raise self._fault
            self._is_in_job = True
            self._missed_model = None
        try:
            yield
            if self._missed_model:  # In a reward or an environment, it has passed for a failure of that code.
                raise self._missed_model
        finally:
            with self._changed:
                self._is_in_job = False
                self._changed.notify_all()

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Hold the policy's lock, after any update that waits for it. Raises if the last one did not succeed."""
        self._no_update_waits.wait(_TURN_S)
        with self._policy.lock:
            if self._fault:
                raise self._fault
            yield

    def holding_lock(self, method: Any) -> Any:
        def locked(*args: Any, **kwargs: Any) -> Any:
            with self._policy.lock:
                return method(*args, **kwargs)

        return locked

    def _note_model_access(self) -> None:
        try:
            with self.whole_weights():
                self._user_has_model = True
                self._policy.models.refresh()  # Raises if the weights have gone only to vLLM.
        except WeightsLost as error:
            self._missed_model = error
            raise

    def _listen(self) -> None:
        with suppress(ConnectionError):  # The run is ending.
            while True:
                for message in self._link.take(WEIGHTS, inf):
                    if isinstance(message, Weights):
                        self.load_adapter(message)
                    else:
                        self._begin(message)

    def _begin(self, update: Update | None) -> None:
        """Start a thread for the update. This one stays free to close a group in which that thread waits."""
        if self._group and (update is None or update.group != self._group.name):
            self._group.close()
            self._group = None
        if update is None:
            return
        if self._group is None:
            rank = update.nodes.index(self._node) + 1
            self._group = Group(update.rendezvous, update.group, rank, self._policy.device)
        threading.Thread(target=self._receive, args=(update, self._group), name="ding-update", daemon=True).start()

    def _receive(self, update: Update, group: Group) -> None:
        arriving = ArrivingUpdate(update, group)
        # Also for the meetings: NCCL must not run while the engine records a CUDA graph.
        with self._turn(), _quick_switches():
            if group.is_closed:
                return
            try:
                arriving.meet()
                self._load(update.version, arriving)
                arriving.meet()
            except Exception as error:
                if not isinstance(error, BrokenGroupError):
                    self._fault = error
                group.close()

    def _load(self, version: int, arriving: ArrivingUpdate) -> None:
        """An error of the policy's own is kept for the next job to raise."""
        self._fault = WeightsLost("An update of the weights was cut short.")
        try:
            self._policy.load_sampler_weights(version, arriving.weights())
        except BrokenGroupError:
            raise
        except Exception as error:
            self._fault = error
        else:
            self._fault = None
        arriving.skip_rest()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._no_update_waits.clear()
        with self._changed:
            self._no_update_waits.set()
            self._waiting_updates += 1
            self._changed.wait_for(lambda: not (self._is_in_job and self._user_has_model))
            self._waiting_updates -= 1
            self._changed.notify_all()
            yield


class _LockedEngine:
    def __init__(self, engine: Engine, follower: Follower) -> None:
        self._engine = engine
        self._follower = follower

    def step(self) -> list[Completion]:
        with self._follower.whole_weights():
            return self._engine.step()

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._engine, name)
        return self._follower.holding_lock(value) if callable(value) else value


@contextmanager
def _quick_switches() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
