"""In a notebook, a step happens whole or not at all: until it changes any weights it can be undone.

After that, an interrupt waits for the step's end. It always waits for a place where stopping is known to be safe,
unless it is repeated.
"""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..log import logger
from ..notebook import in_kernel
from . import random_state
from .context import Context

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

    def receive(self, number: int, frame: Any) -> None:
        if not self.shielded and (self.pending or (self.safe and not self.committed)):
            self.stop()
        if not self.pending:  # Not through logging, which the signal may have interrupted.
            os.write(2, b"Stopping as soon as that is safe. Interrupt again to stop at once.\n")
        self.pending = True

    def stop(self) -> None:
        self.pending = self.safe = False
        raise KeyboardInterrupt


_now = _Interrupts()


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
        if not _now.committed:
            stop_if_interrupted()
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Around short work that must not be left half done, however often the user interrupts."""
    with holding_interrupts(), _setting("shielded") if _now.caught else ExitStack():
        yield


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


def _undo_point(ctx: Context, members: Iterable[Any]) -> Callable[[], None]:
    kept = {name: getattr(ctx, name) for name in ctx._kept - _NEVER_UNDONE if ctx.has_attr(name)}
    loads: list[Callable[[], Any]] = [partial(random_state.restore, random_state.capture())]
    with ExitStack() as stack:
        stack.callback(in_memory.reset, in_memory.set(True))
        for each in members:
            if getattr(each, "_undoes", True) and hasattr(each, "load_state_dict"):
                loads.append(partial(each.load_state_dict, _copied(each.state_dict())))

    def undo() -> None:
        for load in loads:
            load()
        vars(ctx).update(kept, _undone=True)

    return undo


def _copied(state: Any) -> Any:
    """Tensors are shared: they may be a model's weights, which do not change before a step commits."""
    if type(state) is dict:
        return {key: _copied(each) for key, each in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_copied, state))
    return copy(state) if isinstance(state, dict | list | set | deque | np.ndarray) else state
