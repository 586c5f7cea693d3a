"""The optional base class of middleware."""

from collections.abc import Mapping, Sequence
from typing import Any

from .chain import Declared
from .di_engine import step_named
from .router import Role
from .runner import task
from .undo import UndoPoint, in_memory

__getattr__ = step_named  # DI-engine has its middleware in this module.


class Middleware(Declared):
    """A middleware that declares its roles and fields, and gets the task's hooks. Subclasses define `__call__(ctx)`.

    `reads` are the context fields that must be supplied before it (`a|b`: either), `writes` those that it supplies.
    Among peers, a process with none of its `roles` gets `task.void()` from the constructor instead.
    """

    roles: tuple[Role, ...] = ()
    per_group = False
    """It can work on any share of a step's groups and keeps no state, so that each collector may run a copy."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.roles and task.router.is_active and not any(map(task.has_role, cls.roles)):
            return task.void()
        return super().__new__(cls)


def members_state(members: Sequence[Any]) -> dict[str, Any]:
    """The state of a middleware that is made of others."""
    if in_memory.get():
        return {str(at): UndoPoint(each) for at, each in enumerate(members)}
    return {str(at): each.state_dict() for at, each in enumerate(members) if hasattr(each, "state_dict")}


def load_members_state(members: Sequence[Any], state: Mapping[str, Any]) -> None:
    for at, saved in state.items():
        if isinstance(saved, UndoPoint):
            saved.go_back()
        else:
            members[int(at)].load_state_dict(saved)
