"""DI-engine's middleware for the processes of `Parallel.runner`, which pass data and weights to each other."""

import pickle
import time
from collections.abc import Iterator
from math import inf
from typing import Any, Literal

import cloudpickle

from ding_llm._core.log import logger
from ding_llm.distributed.weights import Weights
from ding_llm.errors import one_of, positive
from ding_llm.framework import Middleware, Role, task
from ding_llm.framework.mail import Link

from .share import Share

_PATIENCE_S = 60
_FETCH_TIMEOUT_S = 3600
_DATA, _COUNTERS = ("trajectories", "episodes", "rollouts"), ("env_step", "env_episode")


class _Linked(Middleware):
    """Void in a process without peers."""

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
        assert task.router.link
        return task.router.link

    def _take(self, channel: str, timeout: float) -> list[Any]:
        news = self._link.take(channel, timeout, lambda: task.finish)
        if not news and timeout and self._link.alone:
            task.finish = True
        elif not news and timeout and not task.finish:
            logger.warning("%s got nothing from its peers in %g s, and goes on.", type(self).__name__, timeout)
        return news


class ContextExchanger(_Linked):
    """Use it first. Collectors send their data and counters to the learner, which sends `train_iter` back.

    A learner waits for news in each step, and the others from `skip_n_iter` on. Ray's object store carries large
    messages, so `storage_loader` is unused.
    """

    writes = None
    _needs_role = True

    def __init__(self, skip_n_iter: int = 1, storage_loader: Any = None) -> None:
        self._skip, self._counted = skip_n_iter, dict.fromkeys(_COUNTERS, 0)

    def __call__(self, ctx: Any) -> Iterator[None]:
        learns, collects = task.has_role(Role.LEARNER), task.has_role(Role.COLLECTOR)
        if not collects:
            self._merge(ctx, list(map(pickle.loads, self._take("collected", inf if learns else 0))), learns)
        if not learns:
            for train_iter in self._take("trained", _PATIENCE_S * (ctx.total_step >= self._skip)):
                ctx.train_iter = train_iter
        for channel in ["trained"] * learns + ["collected"] * collects:
            self._link.take(channel)  # From its own kind, and of no use to it.
        yield
        if collects:
            now = {name: getattr(ctx, name, 0) for name in _COUNTERS}
            growth, self._counted = {name: now[name] - self._counted[name] for name in _COUNTERS}, now
            fields = (*_DATA, "trajectory_end_idx", "info_for_logging")
            # As bytes, since Ray would hand arrays over read-only.
            self._link.send(
                "collected", cloudpickle.dumps(growth | {name: getattr(ctx, name, None) for name in fields})
            )
        if learns:
            self._link.send("trained", ctx.train_iter, replaces=True)

    def _merge(self, ctx: Any, messages: list[dict[str, Any]], with_data: bool) -> None:
        if with_data and not messages:  # The run is ending, and what follows expects a list.
            ctx.trajectories = []
        if with_data and hasattr(ctx, "info_for_logging"):
            shares = [Share(each["rollouts"] or [], [], each["info_for_logging"] or {}) for each in messages]
            ctx.info_for_logging |= Share.joined(shares, side_by_side=True).metrics
        for message in messages:
            for name in _COUNTERS:
                setattr(ctx, name, getattr(ctx, name, 0) + message[name])
            if with_data:
                offset = len(getattr(ctx, "trajectories", None) or [])
                ends = [offset + each for each in message["trajectory_end_idx"] or []]
                ctx.trajectory_end_idx = [*getattr(ctx, "trajectory_end_idx", []), *ends]
                for name in (name for name in _DATA if message[name] is not None):
                    setattr(ctx, name, [*(getattr(ctx, name, None) or []), *message[name]])


class PeriodicalModelExchanger(_Linked):
    """`send`s a module's or an `LLMPolicy`'s weights every `period` steps, or `receive`s them.

    A receiver uses one version for at most `stale_toleration` steps, and takes none that was sent over
    `delay_toleration` seconds ago. `model_loader` is unused.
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
        self._model, self._sends = model, one_of("mode", mode, ("send", "receive")) == "send"
        self._period, self._delay = int(positive("period", period)), delay_toleration
        self._most_uses, self._channel, self._uses = (
            positive("stale_toleration", stale_toleration),
            f"model/{event_name}",
            0,
        )

    def __call__(self, ctx: Any) -> Iterator[None]:
        if not self._sends:
            self._receive()
        yield
        if self._sends and ctx.total_step % self._period == 0:
            state = getattr(self._model, "sampler_weights", self._model.state_dict)()
            weights = Weights.put(getattr(self._model, "version", 0), state)
            self._link.send(self._channel, (time.time(), weights), replaces=True)

    def _receive(self) -> None:
        while news := self._take(self._channel, _PATIENCE_S * (self._uses >= self._most_uses)):
            sent, weights = news[-1]
            if time.time() - sent <= self._delay:
                if hasattr(self._model, "load_sampler_weights"):
                    self._model.load_sampler_weights(weights.version, weights.get(_FETCH_TIMEOUT_S))
                else:
                    self._model.load_state_dict(weights.get(_FETCH_TIMEOUT_S))
                self._uses = 0
                break
        self._uses += 1


class ModelExchanger(PeriodicalModelExchanger):
    """The learner sends its weights after each step. From their second step on, the others wait for the newest."""

    _needs_role = True

    def __init__(self, model: Any, model_loader: Any = None) -> None:
        super().__init__(model, "send" if task.has_role(Role.LEARNER) else "receive")


class Barrier(_Linked):
    """Meets its peers in both halves: those that this node attaches to, and `attch_from_nums` that attach to it."""

    def __init__(self, attch_from_nums: int, timeout: float = 60) -> None:
        self._peers, self._timeout = self._link.attached + attch_from_nums, timeout

    def __call__(self, ctx: Any) -> Iterator[None]:
        self._meet(f"barrier/{ctx.total_step}/forward")
        yield
        self._meet(f"barrier/{ctx.total_step}/backward")

    def _meet(self, channel: str) -> None:
        self._link.send(channel, None)
        deadline, came = time.monotonic() + self._timeout, 0
        while came < self._peers:
            if not (news := self._link.take(channel, deadline - time.monotonic())):
                raise TimeoutError(
                    f"Only {came} of {self._peers} peers came to the barrier within {self._timeout:g} s."
                )
            came += len(news)
