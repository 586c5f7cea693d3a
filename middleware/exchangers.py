"""DI-engine's middleware for the processes of `Parallel.runner`: thin names over `distributed/channels`."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from math import inf
from typing import Any, Literal

import torch

from ding_llm._core.log import logger
from ding_llm.distributed.channels import COUNTERS, EXPERIENCES, WEIGHTS
from ding_llm.distributed.channels.counters import LearnerCounters
from ding_llm.distributed.channels.experiences import Experiences, join
from ding_llm.distributed.channels.link import Channel, Link
from ding_llm.distributed.channels.weights import Weights
from ding_llm.errors import one_of, positive
from ding_llm.framework import Context, Middleware, Role, task
from ding_llm.framework.chain import walk
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.engines import engine_dtype

_WAIT_TIMEOUT_S = 60
_LOAD_TIMEOUT_S = 3600


class _PeerMiddleware(Middleware):
    """A middleware that talks to the process's peers. In a process without any, it is void."""

    writes: tuple[str, ...] | None = ()
    _needs_role = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if task.router.link is None:
            return task.void()
        if cls._needs_role and not task.roles:
            logger.warning("%s does nothing, as the task has no role. Call task.add_role first.", cls.__name__)
            return task.void()
        if cls._needs_role and len(task.roles) > 1:
            logger.warning("The task has several roles, so %s may both send and receive.", cls.__name__)
        return super().__new__(cls)

    @property
    def _link(self) -> Link:
        assert isinstance(task.router.link, Link)
        return task.router.link

    def _receive(self, channel: Channel, timeout: float) -> list[Any]:
        """The messages in a channel. If it waits for some and all peers have ended, the run finishes."""
        messages = self._link.take(channel, timeout, give_up=lambda: task.finish)
        if messages or not timeout:
            return messages
        if self._link.is_alone:
            task.finish = True
        elif not task.finish:
            logger.warning("%s got nothing from its peers in %g s, and goes on.", type(self).__name__, timeout)
        return []


class ContextExchanger(_PeerMiddleware):
    """Use it first. Collectors send their data and counters to the learner, which sends `train_iter` back.

    A learner waits for news in each step, and the others from `skip_n_iter` on. Ray's object store carries large
    messages, so `storage_loader` is unused.
    """

    writes = None
    _needs_role = True

    def __init__(self, skip_n_iter: int = 1, storage_loader: Any = None) -> None:
        self._skip_n_iter = skip_n_iter
        self._sent_counts = {"env_step": 0, "env_episode": 0}

    def __call__(self, ctx: Context) -> Iterator[None]:
        is_learner = task.has_role(Role.LEARNER)
        is_collector = task.has_role(Role.COLLECTOR)
        if is_collector:
            self._link.take(EXPERIENCES)  # Drops those of other collectors.
        else:
            self._receive_experiences(ctx, is_learner)
        if not is_learner:
            self._receive_counters(ctx)
        yield
        if is_collector:
            self._send_experiences(ctx)
        if is_learner:
            self._link.send(COUNTERS, LearnerCounters.of(ctx))

    def _send_experiences(self, ctx: Context) -> None:
        message = Experiences.of(ctx)
        for name, sent in self._sent_counts.items():
            total = getattr(ctx, name, 0)
            message.counts[name] = total - sent
            self._sent_counts[name] = total
        self._link.send(EXPERIENCES, message.to_bytes())

    def _receive_experiences(self, ctx: Context, is_learner: bool) -> None:
        """The learner waits for them and takes all. Any other role takes only the counts."""
        received = self._receive(EXPERIENCES, timeout=inf if is_learner else 0)
        messages = [Experiences.from_bytes(pickled) for pickled in received]
        for message in messages:
            message.add_counts_to(ctx)
        if not is_learner:
            return
        if not messages:  # The run is ending, and what follows expects a list.
            ctx.trajectories = []
        for message in messages:
            message.add_data_to(ctx)
        if hasattr(ctx, "info_for_logging"):
            ctx.info_for_logging |= join(messages).metrics

    def _receive_counters(self, ctx: Context) -> None:
        timeout = _WAIT_TIMEOUT_S if ctx.total_step >= self._skip_n_iter else 0
        for counters in self._receive(COUNTERS, timeout):
            ctx.train_iter = counters.train_iter


class PeriodicalModelExchanger(_PeerMiddleware):
    """`send`s a module's or an `LLMPolicy`'s weights every `period` steps, or `receive`s them.

    A receiver uses one version for at most `stale_toleration` steps, and takes none that was sent over
    `delay_toleration` seconds ago. `model_loader` is unused.

    If all its peers are collectors and nothing else, an `LLMPolicy` sends a whole model in their engines' dtype.
    """

    def __init__(
        self,
        model: Any,
        mode: Literal["send", "receive"],
        period: int = 1,
        delay_toleration: float = inf,
        stale_toleration: int = 1,
        event_name: str = "model_exchanger",
        model_loader: Any = None,
    ) -> None:
        self._model = model
        self._sends = one_of("mode", mode, ("send", "receive")) == "send"
        self._period = int(positive("period", period))
        self._max_delay = delay_toleration
        self._max_uses = positive("stale_toleration", stale_toleration)
        self._channel = WEIGHTS._replace(name=f"{WEIGHTS.name}/{event_name}")  # A chain may exchange several models.
        self._uses = 0
        self._dtype_channel = Channel(f"{self._channel.name}/dtype")
        self._dtypes_of_peers: dict[int, torch.dtype | None] = {}
        self._dtype: torch.dtype | None = None

    def around_run(self, ctx: Context) -> AbstractContextManager[Any]:
        """Tell the senders what is enough for this peer, now that its roles and its chain are known."""
        if not self._sends:
            exchangers = [step for step in walk(task.chain) if isinstance(step, PeriodicalModelExchanger)]
            is_passed_on = any(step.sends(self._model) for step in exchangers)
            self._dtype = None if is_passed_on else _sampling_dtype(self._model)
            self._link.send(self._dtype_channel, (task.router.node_id, self._dtype))
        return super().around_run(ctx)

    def sends(self, model: Any) -> bool:
        return self._sends and self._model is model

    def __call__(self, ctx: Context) -> Iterator[None]:
        if not self._sends:
            self._load_newest()
            self._uses += 1
        yield
        if self._sends and ctx.total_step % self._period == 0 and not self._link.is_alone:
            self._link.send(self._channel, Weights.of(self._model, self._dtype_for_peers()))

    def _dtype_for_peers(self) -> torch.dtype | None:
        """What the weights may be rounded to. A peer that has not asked for that gets them exact."""
        self._dtypes_of_peers.update(self._link.take(self._dtype_channel))
        dtypes = {self._dtypes_of_peers.get(peer) for peer in self._link.peers - self._link.departed}
        return dtypes.pop() if len(dtypes) == 1 else None

    def _load_newest(self) -> None:
        """Load weights that have arrived in time. If the present ones are used up, wait for some."""
        timeout = _WAIT_TIMEOUT_S if self._uses >= self._max_uses else 0
        while received := self._receive(self._channel, timeout):
            weights: Weights = received[-1]
            is_exact_enough = weights.rounded_to in (None, self._dtype)  # An earlier run may have asked for less.
            if is_exact_enough and time.time() - weights.published_at <= self._max_delay:
                weights.load_into(self._model, _LOAD_TIMEOUT_S)
                if isinstance(self._model, LLMPolicy):
                    self._model.models.are_rounded = weights.rounded_to is not None
                self._uses = 0
                return


def _sampling_dtype(model: Any) -> torch.dtype | None:
    """The dtype that is enough for a receiver, if it only samples from a whole model and that is below fp32."""
    if not isinstance(model, LLMPolicy) or task.roles != {Role.COLLECTOR} or model.models.wants_adapter:
        return None
    dtype = engine_dtype(model.cfg, model.device)
    return None if dtype == torch.float32 else dtype


class ModelExchanger(PeriodicalModelExchanger):
    """The learner sends its weights after each step. From their second step on, the others wait for the newest."""

    _needs_role = True

    def __init__(self, model: Any, model_loader: Any = None) -> None:
        super().__init__(model, "send" if task.has_role(Role.LEARNER) else "receive")


class Barrier(_PeerMiddleware):
    """Meets its peers in both halves: those that this node attaches to, and `attch_from_nums` that attach to it."""

    def __init__(self, attch_from_nums: int, timeout: float = 60) -> None:
        self._peers = self._link.attached + attch_from_nums
        self._timeout = timeout

    def __call__(self, ctx: Context) -> Iterator[None]:
        self._meet(Channel(f"barrier/{ctx.total_step}/forward"))
        yield
        self._meet(Channel(f"barrier/{ctx.total_step}/backward"))

    def _meet(self, channel: Channel) -> None:
        self._link.send(channel, None)
        deadline = time.monotonic() + self._timeout
        arrived = 0
        while arrived < self._peers:
            arrivals = self._link.take(channel, deadline - time.monotonic())
            if not arrivals:
                raise TimeoutError(
                    f"Only {arrived} of {self._peers} peers came to the barrier within {self._timeout:g} s."
                )
            arrived += len(arrivals)
