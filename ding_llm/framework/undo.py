"""A step happens whole or not at all: until it changes any weights, it can be undone.

That lets a notebook make the step again, and a saver keep the step before it.
"""

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ding_llm._core.kernel import in_kernel
from ding_llm._core.log import Reminder, logger
from ding_llm._core.names import name_of
from ding_llm._core.signals import abortable, commit, uninterrupted
from ding_llm.errors import first_line

from . import random_state
from .context import Context

in_memory: ContextVar[bool] = ContextVar("in_memory", default=False)
"""The state that is asked for is only for undoing, so a member may give its cheaper `_undo_point()`."""
# An evaluation holds for as long as the weights do, and is logged already.
_NEVER_UNDONE = {"last_eval_iter", "last_eval_value", "wandb_url"}
_MOST_COPIED_ELEMENTS = 1 << 18


@dataclass
class _Copies:
    """What tells whether undoing a step gives the very state that it began with."""

    failed: bool = False
    shared_tensors: list[tuple[Any, int]] = field(default_factory=list)
    """Each with the count of its changes."""

    def shared_have_changed(self) -> bool:
        return any(tensor._version != version for tensor, version in self.shared_tensors)


_copies = _Copies()
_reminders: defaultdict[str, Reminder] = defaultdict(Reminder)


@contextmanager
def whole_step(
    ctx: Context, members: Iterable[Any], abandon: Callable[[], None], save: Callable[[], None] | None
) -> Iterator[None]:
    """Undo a step that fails, and then `save`. `abandon` ends the step's work on other threads."""
    global _copies
    if not (save or in_kernel()):
        yield
        return
    undo, step, is_abandoned = _undo_point(ctx, members), ctx.total_step + 1, False
    copies, _copies = _copies, _Copies()

    def undo_and_save() -> None:
        copies.failed |= copies.shared_have_changed()
        with uninterrupted():
            undo()
        if in_kernel():
            logger.info("Step %d is undone. The next task.run begins with it.", step)
        if save and not copies.failed:
            save()
        elif save:
            logger.warning("Step %d cannot be undone in full, so a resumed run starts from the last checkpoint.", step)

    with ExitStack() as stack:
        if sys.modules.get("torch"):
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            stack.enter_context(register_optimizer_step_pre_hook(commit))  # For optimizers of the user's own.
        try:
            with abortable(undo_and_save) as work:
                try:
                    yield
                except BaseException:
                    abandon()
                    is_abandoned = True
                    raise
        except BaseException:
            if is_abandoned and not work.committed:
                undo_and_save()
            elif is_abandoned and in_kernel():
                logger.warning("Step %d stopped after its training, so it counts. The logs may lack it.", step)
            elif is_abandoned:
                logger.warning(
                    "Step %d stopped after its update, so a resumed run starts from the last checkpoint.", step
                )
            raise


def kept_fields(ctx: Context) -> dict[str, Any]:
    """A copy of what `ctx` carries into the next step, for `as_before`."""
    names = (ctx._kept | {"total_step", "_kept_keys"}) - _NEVER_UNDONE
    return {name: _copied(value) for name, value in vars(ctx).items() if name in names}


def as_before(ctx: Context, kept: Mapping[str, Any]) -> Context:
    earlier = copy(ctx)
    vars(earlier).update(kept)
    return earlier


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
    """A member's state. A failure to give or take it costs the checkpoint at a stop, but not the run."""

    def __init__(self, member: Any) -> None:
        self._member, self._copies = member, _copies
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
            self._copies.failed = True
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
    """Large or trained tensors are shared: they may be weights, which do not change before a step commits."""
    if type(state) in (dict, OrderedDict, defaultdict):
        duplicate = copy(state)
        duplicate.update({key: _copied(item) for key, item in state.items()})
        return duplicate
    if type(state) in (list, tuple):
        return type(state)(map(_copied, state))
    if (torch := sys.modules.get("torch")) and isinstance(state, torch.Tensor):
        if state.is_inference() or (state.numel() <= _MOST_COPIED_ELEMENTS and not state.requires_grad):
            return state.clone()
        _copies.shared_tensors.append((state, state._version))
    if type(state) in (np.random.Generator, random.Random):
        return deepcopy(state)
    return copy(state) if isinstance(state, dict | list | set | deque | np.ndarray) else state
