"""The middleware and wrappers of a chain, in order. In a notebook, a cell that is run again replaces what it added."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, NamedTuple, TypeAlias

from ding_llm._core.kernel import Cell, cell
from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.errors import InputError

from .chain import Declared, flatten
from .halves import Step, around
from .state import has_state

Lock: TypeAlias = AbstractContextManager[Any]


class VoidMiddleware:
    """Stands in for a middleware that this process does not need."""

    def __call__(self, ctx: Any) -> None:
        pass


@dataclass
class Entry:
    given: Step
    wrapped: Step
    lock: Lock | None
    cell: Cell | None

    @property
    def step(self) -> Step:
        return locked(self.wrapped, self.lock)


class _Wrapper(NamedTuple):
    apply: Callable[[Step], Step]
    cell: Cell | None


class Lineup:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.hooked: dict[int, Declared] = {}
        self.stateful: dict[int, Any] = {}
        self.unsaved: dict[int, str | None] = {}
        """Those with state that came up only in the loop; None once that has been said."""
        self._wrappers: list[_Wrapper] = []
        self._dismissed: dict[int, Declared] = {}

    @property
    def given(self) -> list[Step]:
        return [each.given for each in self.entries]

    def admit(self, fns: Iterable[Step], looping: bool = False) -> list[Step]:
        """Note their hooks and state, wherever they are run. Returns those that are not void."""
        real = [fn for fn in fns if not isinstance(fn, VoidMiddleware)]
        for fn in real:
            _check_callable(fn)
        self.hooked |= {id(each): each for each in flatten(real) if isinstance(each, Declared)}
        for each in filter(has_state, flatten(real)):
            if not looping:
                self.stateful[id(each)] = each
            elif id(each) not in self.stateful:
                self.unsaved.setdefault(id(each), name_of(each))
        return real

    def add(self, fn: Step, lock: Lock | None) -> None:
        now = cell()
        place = _place(self.entries, now)
        gone = self.given[place]
        self.entries[place] = [Entry(fn, self._wrapped(fn), lock, now)]
        if gone:
            logger.info("This cell replaces what it added before: %s.", ", ".join(map(name_of, gone)))
        elif now and any(each.cell != now and kind_of(each.given) == kind_of(fn) for each in self.entries):
            logger.warning("The chain now has more than one %s. To swap one instead, use task.replace.", name_of(fn))
        if gone or self.entries[-1].given is not fn:
            self._dismiss(gone)

    def replace(self, fn: Step, old: Step | None) -> None:
        _check_callable(fn)
        if old is None and isinstance(fn, VoidMiddleware):
            return
        if old is None:
            found = [each for each in self.entries if kind_of(each.given) == kind_of(fn)]
        else:
            found = [each for each in self.entries if each.given == old]
        if len(found) != 1:
            raise InputError(
                f"task.replace needs one {name_of(fn if old is None else old)} in the chain, and found {len(found)} "
                f"among: {', '.join(map(name_of, self.given)) or 'none'}. Pass one of those as `old`, or build the "
                "chain again."
            )
        entry, gone = found[0], found[0].given
        entry.given, entry.wrapped = fn, self._wrapped(fn)
        self.admit([fn])
        self._dismiss([gone])

    def add_wrapper(self, wrapper: Callable[[Step], Step]) -> None:
        place = _place(self._wrappers, cell())
        is_last = place.start == len(self._wrappers)
        self._wrappers[place] = [_Wrapper(wrapper, cell())]
        for entry in self.entries:
            entry.wrapped = wrapper(entry.wrapped) if is_last else self._wrapped(entry.given)

    def close_dismissed(self) -> None:
        """Not as they leave, as the rest of a cell may use them again."""
        while self._dismissed:
            key, middleware = self._dismissed.popitem()
            if key not in self.hooked:
                middleware.close()

    def _dismiss(self, gone: list[Step]) -> None:
        """Forget them, and put hooks and state back into the chain's order."""
        places = {id(each): at for at, each in enumerate(flatten(self.given))}
        left = set(map(id, flatten(gone))) - places.keys()
        self._dismissed |= {key: self.hooked[key] for key in left & self.hooked.keys()}
        self.hooked, self.stateful = (
            {key: known[key] for key in sorted(known, key=lambda key: places.get(key, inf)) if key not in left}
            for known in (self.hooked, self.stateful)
        )

    def _wrapped(self, fn: Step) -> Step:
        for wrapper in self._wrappers:
            fn = wrapper.apply(fn)
        return fn


def locked(fn: Step, lock: Lock | None) -> Step:
    return fn if lock is None else around(fn, lambda: lock)


def kind_of(fn: Any) -> Any:
    """What a middleware has in common with the one that the same line makes when it is run again."""
    while isinstance(fn, partial):
        fn = fn.func
    if name_of(fn) == "<lambda>" and hasattr(fn, "__code__"):
        return fn.__code__.co_code, fn.__code__.co_names
    if getattr(fn, "__self__", None) is not None:
        return type(fn.__self__).__name__, name_of(fn)
    return getattr(fn, "__qualname__", "").rpartition(".")[0], name_of(fn)


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"A middleware is a callable of ctx, not {type(fn).__name__}.")
    if isinstance(fn, type) and issubclass(fn, Declared):
        raise TypeError(f"{fn.__name__} makes a middleware when called: use {fn.__name__}(...).")


def _place(members: Sequence[Entry | _Wrapper], now: Cell | None) -> slice:
    """Over what an earlier execution of the cell added, after what this one has, or at the end."""
    own = [at for at, each in enumerate(members) if now and each.cell and each.cell.name == now.name]
    if own and members[own[0]].cell != now:
        return slice(own[0], own[-1] + 1)
    end = own[-1] + 1 if own else len(members)
    return slice(end, end)
