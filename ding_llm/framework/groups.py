"""Several middleware as one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ding_llm._core.names import name_of

from .halves import Half, Stack, Step, discard, push, unwind


class Serial:
    """Forward halves in order on one thread, backward halves in reverse."""

    def __init__(self, members: Sequence[Step]) -> None:
        self.members = tuple(members)
        self.__name__ = f"{type(self).__name__.lower()}<{','.join(map(name_of, members))}>"

    def __call__(self, ctx: Any) -> Half:
        stack: Stack = []
        try:
            self._forward(stack, ctx)
            yield
            unwind(stack)
        finally:
            discard(stack)

    def _forward(self, stack: Stack, ctx: Any) -> None:
        for member in self.members:
            push(stack, member, ctx)


class Parallel(Serial):
    """Forward halves at the same time, joined before the group returns."""

    def __init__(self, members: Sequence[Step], on_error: Callable[[], None]) -> None:
        super().__init__(members)
        self._on_error = on_error

    def _forward(self, stack: Stack, ctx: Any) -> None:
        errors: list[BaseException] = []

        def run(place: Stack, member: Step) -> None:
            try:
                push(place, member, ctx)
            except BaseException as error:
                errors.append(error)
                self._on_error()

        # Threads of its own: on the task's pool, a group could wait for the very worker that it occupies.
        threads = ThreadPoolExecutor(max(len(self.members), 1))
        try:
            for member in self.members:
                place: Stack = []
                stack.append(place)
                threads.submit(run, place, member)
            threads.shutdown()
        except BaseException:
            self._on_error()
            threads.shutdown()
            raise
        if errors:
            raise errors[0]
