"""The middleware and wrappers that a task has been given, in order."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeAlias

from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.errors import InputError

from .chain import Declared, children_of, flatten, walk
from .context import Context
from .halves import Step, around
from .host import current_host
from .state import has_state

Lock: TypeAlias = AbstractContextManager[Any]


class VoidMiddleware:
    """Stands in for a middleware that this process does not need."""

    def __call__(self, ctx: Context) -> None:
        pass


@dataclass
class Entry:
    given: Step
    wrapped: Step
    lock: Lock | None
    origin: Any

    @property
    def step(self) -> Step:
        """The middleware as it is run, with its wrappers and lock."""
        return locked(self.wrapped, self.lock)


class _Wrapper(NamedTuple):
    apply: Callable[[Step], Step]
    origin: Any


class Registry:
    """The dicts are by the id of each middleware, which need not be hashable."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.hooked: dict[int, Declared] = {}
        """Those that get the hooks: the chain's, their children, and those that the task ran for another."""
        self.stateful: dict[int, Any] = {}
        """Those whose state is saved. A child's state is part of its parent's, if that has one."""
        self._unsaved: dict[int, str] = {}
        self._reported: set[int] = set()
        self._wrappers: list[_Wrapper] = []
        self._removed: dict[int, Declared] = {}

    @property
    def chain(self) -> list[Step]:
        return [entry.given for entry in self.entries]

    def admit(self, steps: Iterable[Step], is_looping: bool = False) -> list[Step]:
        """Note their hooks and state, wherever they are run. Returns those that are not void."""
        steps = [step for step in steps if not isinstance(step, VoidMiddleware)]
        for step in steps:
            _check_callable(step)
        self.hooked |= {id(step): step for step in walk(steps) if isinstance(step, Declared)}
        stateful = {id(step): step for step in _outermost_with_state(steps)}
        if is_looping:  # A resumed run would not know them in time to load their state.
            self._unsaved |= {key: name_of(step) for key, step in stateful.items()}
        else:
            self.stateful |= stateful
        return steps

    def warn_of_unsaved(self) -> None:
        """Name, once, each middleware with state that turned up only in the loop and may not be saved."""
        saved = set(self.stateful)
        for step in walk(self.stateful.values()):
            if id(step) in saved and isinstance(step, Declared) and step.saves_children:
                saved.update(map(id, flatten(children_of(step))))
        for key, name in self._unsaved.items():
            if key not in saved and key not in self._reported:
                self._reported.add(key)
                logger.warning("%s is run by another middleware, so it is saved only if that one's state has it.", name)

    def undo_parts(self) -> list[Any]:
        """All objects whose state a failed step must give back, each once."""
        parts: dict[int, Any] = {}
        for step in walk([*self.chain, *self.stateful.values()]):
            own = step.undo_parts() if isinstance(step, Declared) else [step]
            parts |= {id(part): part for part in own}
        return list(parts.values())

    def add(self, step: Step, lock: Lock | None) -> None:
        host = current_host()
        origin = host.origin()
        place = host.place([entry.origin for entry in self.entries])
        replaced = self.chain[place]
        self.entries[place] = [Entry(step, self._wrapped(step), lock, origin)]
        host.on_use(step, replaced, [entry.given for entry in self.entries if entry.origin != origin])
        if replaced or self.entries[-1].given is not step:
            self._remove(replaced)

    def replace(self, step: Step, old: Step | None) -> None:
        _check_callable(step)
        if old is None and isinstance(step, VoidMiddleware):
            return
        if old is None:
            found = [entry for entry in self.entries if kind_of(entry.given) == kind_of(step)]
        else:
            found = [entry for entry in self.entries if entry.given == old]
        if len(found) != 1:
            raise InputError(
                f"task.replace needs one {name_of(step if old is None else old)} in the chain, and found {len(found)} "
                f"among: {', '.join(map(name_of, self.chain)) or 'none'}. Pass one of those as `old`, or build the "
                "chain again."
            )
        (entry,) = found
        replaced = entry.given
        entry.given = step
        entry.wrapped = self._wrapped(step)
        self.admit([step])
        self._remove([replaced])

    def add_wrapper(self, wrapper: Callable[[Step], Step]) -> None:
        host = current_host()
        place = host.place([known.origin for known in self._wrappers])
        is_outermost = place.start == len(self._wrappers)
        self._wrappers[place] = [_Wrapper(wrapper, host.origin())]
        for entry in self.entries:
            entry.wrapped = wrapper(entry.wrapped) if is_outermost else self._wrapped(entry.given)

    def close_removed(self) -> None:
        """Close the middleware that were replaced. That waits until now, as the rest of a cell may use them again."""
        while self._removed:
            key, middleware = self._removed.popitem()
            if key not in self.hooked:
                middleware.close()

    def _remove(self, steps: list[Step]) -> None:
        """Forget these steps, and put hooks and state back into the chain's order."""
        order = {id(step): index for index, step in enumerate(walk(self.chain))}
        gone = set(map(id, walk(steps))) - order.keys()

        def in_order(known: Mapping[int, Any]) -> dict[int, Any]:
            return {key: known[key] for key in sorted(known, key=lambda key: order.get(key, inf)) if key not in gone}

        self._removed |= {key: self.hooked[key] for key in gone & self.hooked.keys()}
        self.hooked = in_order(self.hooked)
        self.stateful = in_order(self.stateful)

    def _wrapped(self, step: Step) -> Step:
        for wrapper in self._wrappers:
            step = wrapper.apply(step)
        return step


def locked(step: Step, lock: Lock | None) -> Step:
    return step if lock is None else around(step, lambda: lock)


def kind_of(step: Any) -> Any:
    """What a middleware has in common with the one that the same line makes when it is run again."""
    while isinstance(step, partial):
        step = step.func
    if name_of(step) == "<lambda>" and hasattr(step, "__code__"):
        return step.__code__.co_code, step.__code__.co_names
    if getattr(step, "__self__", None) is not None:
        return type(step.__self__).__name__, name_of(step)
    return getattr(step, "__qualname__", "").rpartition(".")[0], name_of(step)


def _outermost_with_state(steps: Iterable[Step]) -> Iterable[Any]:
    for step in flatten(steps):
        if has_state(step):
            yield step
        else:
            yield from _outermost_with_state(children_of(step))


def _check_callable(step: Any) -> None:
    if not callable(step):
        raise TypeError(f"A middleware is a callable of ctx, not {type(step).__name__}.")
    if isinstance(step, type) and issubclass(step, Declared):
        raise TypeError(f"{step.__name__} makes a middleware when called: use {step.__name__}(...).")
