"""The optional base class of middleware."""

from typing import Any

from .chain import Declared
from .router import Role
from .runner import task


class Middleware(Declared):
    """A middleware that declares its roles and fields, and gets the task's hooks. Subclasses define `__call__(ctx)`.

    `reads` are the context fields that must be supplied before it (`a|b`: either), `writes` those that it supplies.
    Among peers, a process with none of its `roles` gets `task.void()` from the constructor instead.
    """

    roles: tuple[Role, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.roles and task.router.is_active and not any(map(task.has_role, cls.roles)):
            return task.void()
        return super().__new__(cls)
