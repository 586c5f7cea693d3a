"""The optional base classes of middleware."""

from collections.abc import Mapping, Sequence
from typing import Any

from .chain import Declared
from .di_engine import step_named
from .router import Role
from .runner import task
from .state import has_state

__getattr__ = step_named  # DI-engine has its middleware in this module.


class Middleware(Declared):
    """A middleware that declares its roles and fields, and gets the task's hooks. Subclasses define `__call__(ctx)`.

    `reads` are the context fields that must be supplied before it (`a|b`: either), `writes` those that it supplies.
    Among peers, a process with none of its `roles` gets `task.void()` from the constructor instead.
    """

    roles: tuple[Role, ...] = ()
    updates_policy = False
    """It updates the weights of its `policy`."""
    per_group = False
    """It can work on any share of a step's groups and keeps no state, so that each collector may run a copy."""
    ends_on_learner = False
    """With `per_group`: `begin_in_collector` and `end_on_learner` are called in its place."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.roles and task.router.is_active and not any(map(task.has_role, cls.roles)):
            return task.void()
        return super().__new__(cls)

    def begin_in_collector(self, ctx: Any) -> Sequence[Any]:
        """Work on one collector's groups, and return what the learner needs to go on."""
        raise NotImplementedError

    def end_on_learner(self, ctx: Any, begun: Sequence[Any]) -> None:
        """Work on all groups. `begun` is what the collectors have returned, in the order of the problems."""
        raise NotImplementedError


class Composite(Middleware):
    """A middleware that runs its `children`, and has no state but theirs."""

    saves_children = True

    def state_dict(self) -> dict[str, Any]:
        return members_state(self.children)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self.children, state)

    def close(self) -> None:
        """Close the children that are no `Middleware`, and so get no hooks from the task."""
        for child in self.children:
            if not isinstance(child, Declared) and hasattr(child, "close"):
                child.close()

    def undo_parts(self) -> Sequence[Any]:
        return []  # Each child names its own.


def members_state(members: Sequence[Any]) -> dict[str, Any]:
    """The states of those that have one, by their index."""
    return {str(index): member.state_dict() for index, member in enumerate(members) if has_state(member)}


def load_members_state(members: Sequence[Any], state: Mapping[str, Any]) -> None:
    for index, saved in state.items():
        members[int(index)].load_state_dict(saved)
