"""In a notebook, a step happens whole or not at all: until it changes any weights it can be undone.

After that, an interrupt waits for the step's end. It always waits for a place where stopping is known to be safe,
unless it is repeated.
"""

import os
import signal
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import first_line
from ..log import Reminder, logger
from ..notebook import in_kernel
from . import random_state
from .context import Context
from .halves import name_of

in_memory: ContextVar[bool] = ContextVar("in_memory", default=False)
"""The state that is asked for is only for undoing, so a member may give its cheaper `_undo_point()`."""
# An evaluation holds for as long as the weights do, and is logged already.
_NEVER_UNDONE = {"last_eval_iter", "last_eval_value", "wandb_url"}


@dataclass
class _Interrupts:
    caught: bool = False
    pending: bool = False
    safe: bool = False
    shielded: bool = False
    committed: bool = False
    saves: bool = False
    """The first interrupt waits for the step's end, where a checkpoint is taken."""

    @property
    def stops_at_once(self) -> bool:
        return self.safe and not (self.committed or self.saves)

    def receive(self, number: int, frame: Any) -> None:
        if not self.shielded and (self.pending or self.stops_at_once):
            self.stop()
        if not self.pending:  # Not through logging, which the signal may have interrupted.
            when = b"after this step, with a checkpoint" if self.saves else b"as soon as that is safe"
            os.write(2, b"Stopping %b. Interrupt again to stop at once.\n" % when)
        self.pending = True

    def stop(self) -> None:
        self.pending = self.safe = False
        raise KeyboardInterrupt


_now = _Interrupts()
_reminders: defaultdict[str, Reminder] = defaultdict(Reminder)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _setting(name: str) -> Iterator[None]:
    before = getattr(_now, name)
    try:
        setattr(_now, name, before or _on_main_thread())
        yield
    finally:
        if _on_main_thread():
            setattr(_now, name, before)


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """A handler of the user's own is left alone."""
    if not (in_kernel() and _on_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    vars(_now).update(vars(_Interrupts(caught=True)))
    signal.signal(signal.SIGINT, _now.receive)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _now.caught = False
    if _now.pending:
        _now.stop()


@contextmanager
def interruptible() -> Iterator[None]:
    """Around long work that can simply be done again."""
    if not _now.caught or not _on_main_thread():
        yield
        return
    with _setting("safe"):
        if _now.stops_at_once:
            stop_if_interrupted()
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Around short work that must not be left half done, however often the user interrupts."""
    with holding_interrupts(), _setting("shielded") if _now.caught else ExitStack():
        yield


def saving_on_interrupt() -> AbstractContextManager[None]:
    return _setting("saves")


def pending() -> KeyboardInterrupt | None:
    return KeyboardInterrupt() if _now.caught and _now.pending else None


def stop_if_interrupted() -> None:
    if _now.caught and _now.pending and not _now.shielded and _on_main_thread():
        _now.stop()


def commit(*_: Any) -> None:
    """From here on the step cannot be undone."""
    _now.committed = True


@contextmanager
def whole_step(ctx: Context, members: Iterable[Any], abandon: Callable[[], None]) -> Iterator[None]:
    """`abandon` ends the step's work on other threads."""
    if not in_kernel():
        yield
        return
    undo, _now.committed = _undo_point(ctx, members), False
    with ExitStack() as stack:
        if sys.modules.get("torch"):
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            stack.enter_context(register_optimizer_step_pre_hook(commit))  # For optimizers of the user's own.
        try:
            yield
        except BaseException:
            step = ctx.total_step + 1
            abandon()
            with uninterrupted():
                if _now.committed:
                    logger.warning("Step %d stopped after its training, so it counts. The logs may lack it.", step)
                else:
                    undo()
                    logger.info("Step %d is undone. The next task.run begins with it.", step)
            raise
        finally:
            _now.committed = False


def renewed(ctx: Any) -> Any:
    """The next step's context. After an undone step, that is the one it began with, whatever `renew` has changed."""
    new = ctx.renew()
    if (start := vars(ctx).get("_undone")) is not None:
        kept = {name: value for name, value in vars(ctx).items() if name in ctx._kept}
        vars(new).update(start | kept)
    return new


def _undo_point(ctx: Context, members: Iterable[Any]) -> Callable[[], None]:
    kept = {name: value for name, value in vars(ctx).items() if name in ctx._kept - _NEVER_UNDONE}
    start = {name: _copied(value) for name, value in vars(ctx).items() if name not in {*ctx._kept, "_kept_keys"}}
    chance, points = random_state.capture(), [UndoPoint(each) for each in members if getattr(each, "_undoes", True)]

    def undo() -> None:
        for each in points:
            each.go_back()
        random_state.restore(chance)
        vars(ctx).update(kept, _undone=start)

    return undo


class UndoPoint:
    """A member's state. A script would not ask for it, so a failure to give or take it is only a warning."""

    def __init__(self, member: Any) -> None:
        self._member = member
        self._undo: Callable[[], None] = lambda: None
        with self._tolerating():
            if hasattr(member, "_undo_point"):
                self._undo = member._undo_point()
            elif hasattr(member, "state_dict") and hasattr(member, "load_state_dict"):
                state = _copied(_state_of(member))
                self._undo = lambda: _load_if_changed(member, state)

    def go_back(self) -> None:
        with self._tolerating():
            self._undo()

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name, cause = name_of(self._member), f"{type(error).__name__}: {first_line(error)}"
            _reminders[name].warn("A step that fails is not undone for %s, as its state raises %s", name, cause)


def _state_of(member: Any) -> Any:
    with ExitStack() as stack:
        stack.callback(in_memory.reset, in_memory.set(True))
        return member.state_dict()


def _load_if_changed(member: Any, state: Any) -> None:
    """Loading may have side effects. So may taking a buffer's undo point again."""
    if _holds_points(state) or not _same(state, _state_of(member)):
        member.load_state_dict(state)


def _holds_points(state: Any) -> bool:
    inside = state.values() if isinstance(state, dict) else state if isinstance(state, list | tuple) else ()
    return isinstance(state, UndoPoint) or any(map(_holds_points, inside))


def _same(before: Any, now: Any) -> bool:
    """False also where that cannot be told, as for arrays."""
    try:
        return bool(before == now)
    except Exception:
        return False


def _copied(state: Any) -> Any:
    """Tensors are shared: they may be a model's weights, which do not change before a step commits."""
    if type(state) is dict:
        return {key: _copied(each) for key, each in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_copied, state))
    return copy(state) if isinstance(state, dict | list | set | deque | np.ndarray) else state
