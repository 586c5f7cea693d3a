"""Makes a step happen whole or not at all: until it changes any weights, it can be undone.

That lets a saver keep the step before a failed one, and a notebook make the failed one again.
"""

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from typing import Any, TypeVar

import numpy as np

from ding_llm._core import signals
from ding_llm._core.log import Reminder, logger
from ding_llm._core.names import name_of
from ding_llm.errors import first_line

from . import random_state
from .context import Context
from .host import Host

_ContextT = TypeVar("_ContextT", bound=Context)
# An evaluation holds for as long as the weights do, and is logged already.
_NEVER_UNDONE = {"last_eval_iter", "last_eval_value", "wandb_url"}
_MAX_COPIED_ELEMENTS = 1 << 18
_reminders: defaultdict[str, Reminder] = defaultdict(Reminder)


@contextmanager
def whole_step(
    ctx: Context,
    parts: Iterable[Any],
    abandon: Callable[[], None],
    save: Callable[[], None] | None,
    host: Host,
) -> Iterator[None]:
    """Undo the step if it fails, and then `save`. `abandon` ends the step's work on other threads."""
    snapshot = Snapshot(ctx, parts)
    step = ctx.total_step + 1
    is_abandoned = False

    def undo_and_save() -> None:
        with signals.uninterrupted():
            is_exact = snapshot.restore()
        host.on_failed_step(step, is_undone=True)
        if save and is_exact:
            save()
        elif save:
            logger.warning("Step %d cannot be undone in full, so a resumed run starts from the last checkpoint.", step)

    with _optimizers_commit():
        try:
            with signals.abortable(rescue=undo_and_save) as work:
                try:
                    yield
                except BaseException:
                    abandon()
                    is_abandoned = True
                    raise
        except BaseException:
            if not is_abandoned:  # Other threads may still be changing the state.
                raise
            if work.committed:
                host.on_failed_step(step, is_undone=False)
            else:
                undo_and_save()
            raise


class Snapshot:
    """The context, the random streams and the `state_dict` of each part, as a step begins."""

    def __init__(self, ctx: Context, parts: Iterable[Any]) -> None:
        self._ctx = ctx
        self._copier = _Copier()
        self._has_failed = False
        fields = {name: value for name, value in vars(ctx).items() if name != "_kept_keys"}
        self._kept = {name: value for name, value in fields.items() if name in ctx.kept_keys - _NEVER_UNDONE}
        self._others = {name: self._copier.copy(value) for name, value in fields.items() if name not in ctx.kept_keys}
        self._rng_state = random_state.capture()
        self._states = []
        for part in parts:
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
                with self._tolerating_errors(part):
                    self._states.append((part, self._copier.copy(part.state_dict())))

    def restore(self) -> bool:
        """Returns whether all is now exactly as it was. The context keeps the step's other fields, for a look."""
        shared_have_changed = self._copier.shared_have_changed()
        for part, state in self._states:
            with self._tolerating_errors(part):
                if not _is_equal(state, part.state_dict()):  # Loading may have side effects.
                    part.load_state_dict(state)
        random_state.restore(self._rng_state)
        vars(self._ctx).update(self._kept, _before_undone_step=self._others)
        return not (self._has_failed or shared_have_changed)

    @contextmanager
    def _tolerating_errors(self, part: Any) -> Iterator[None]:
        """A failure to give or take a state costs the checkpoint at a stop, but not the run."""
        try:
            yield
        except Exception as error:
            self._has_failed = True
            name = name_of(part)
            cause = f"{type(error).__name__}: {first_line(error)}"
            _reminders[name].warn("A step that fails is not undone for %s, as its state raises %s", name, cause)


def renewed(ctx: _ContextT) -> _ContextT:
    """The next step's context. After an undone step, that is the one it began with, whatever `renew` has changed."""
    new = ctx.renew()
    if (before := vars(ctx).get("_before_undone_step")) is not None:
        vars(new).update(before | {name: value for name, value in vars(ctx).items() if name in ctx.kept_keys})
    return new


def kept_fields(ctx: Context) -> dict[str, Any]:
    """A copy of what `ctx` carries into the next step, for `with_fields`."""
    names = (ctx.kept_keys | {"total_step", "_kept_keys"}) - _NEVER_UNDONE
    return {name: _Copier().copy(value) for name, value in vars(ctx).items() if name in names}


def with_fields(ctx: _ContextT, fields: Mapping[str, Any]) -> _ContextT:
    changed = copy(ctx)
    vars(changed).update(fields)
    return changed


class _Copier:
    """Copies containers and arrays. Large or trained tensors are shared: weights do not change before a commit."""

    def __init__(self) -> None:
        self._shared_tensors: list[tuple[Any, int]] = []

    def copy(self, state: Any) -> Any:
        if type(state) in (dict, OrderedDict, defaultdict):
            duplicate = copy(state)
            duplicate.update({key: self.copy(item) for key, item in state.items()})
            return duplicate
        if type(state) in (list, tuple):
            return type(state)(map(self.copy, state))
        if (torch := sys.modules.get("torch")) and isinstance(state, torch.Tensor):
            if state.is_inference() or (state.numel() <= _MAX_COPIED_ELEMENTS and not state.requires_grad):
                return state.clone()
            self._shared_tensors.append((state, _changes_of(state)))
        if type(state) in (np.random.Generator, random.Random):
            return deepcopy(state)
        return copy(state) if isinstance(state, dict | list | set | deque | np.ndarray) else state

    def shared_have_changed(self) -> bool:
        return any(_changes_of(tensor) != changes for tensor, changes in self._shared_tensors)


def _changes_of(tensor: Any) -> int:
    """How often a tensor has been changed in place."""
    return int(tensor._version)  # noqa: SLF001


def _is_equal(before: Any, now: Any) -> bool:
    """False also where that cannot be told, as for arrays."""
    try:
        return bool(before == now)
    except Exception:
        return False


@contextmanager
def _optimizers_commit() -> Iterator[None]:
    """Have the step of any torch optimizer count as an update, also that of a user's own."""
    with ExitStack() as stack:
        if sys.modules.get("torch"):
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            stack.enter_context(register_optimizer_step_pre_hook(signals.commit))
        yield
