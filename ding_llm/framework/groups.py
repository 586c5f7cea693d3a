"""Several middleware as one."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ding_llm._core.names import name_of

from .context import Context
from .halves import Half, Stack, Step, discard, push, resume, unwind


class Group:
    """Only says how its children are run. Checks, hooks and checkpoints see the children, and not the group."""

    children: Sequence[Step]


class Nest(Group):
    """Runs a forward half, and returns a function that runs the backward half. Else the task runs that."""

    def __init__(self, child: Step, run_forward: Callable[[Context], Half | None]) -> None:
        self.children = (child,)
        self._run_forward = run_forward
        self.__name__ = name_of(child)

    def __call__(self, ctx: Context) -> Callable[[], None]:
        return partial(resume, self._run_forward(ctx))


class Serial(Group):
    """Forward halves in order on one thread, backward halves in reverse."""

    def __init__(self, children: Sequence[Step]) -> None:
        self.children = tuple(children)
        self.__name__ = f"{type(self).__name__.lower()}<{','.join(map(name_of, children))}>"

    def __call__(self, ctx: Context) -> Half:
        stack: Stack = []
        try:
            self._forward(stack, ctx)
            yield
            unwind(stack)
        finally:
            discard(stack)

    def _forward(self, stack: Stack, ctx: Context) -> None:
        for child in self.children:
            push(stack, child, ctx)


class Parallel(Serial):
    """Forward halves at the same time, joined before the group returns."""

    def __init__(self, children: Sequence[Step], on_error: Callable[[], None]) -> None:
        super().__init__(children)
        self._on_error = on_error

    def _forward(self, stack: Stack, ctx: Context) -> None:
        errors: list[BaseException] = []

        def run(place: Stack, child: Step) -> None:
            try:
                push(place, child, ctx)
            except BaseException as error:
                errors.append(error)
                self._on_error()

        # Threads of its own: on the task's pool, a group could wait for the very worker that it occupies.
        threads = ThreadPoolExecutor(max(len(self.children), 1))
        try:
            for child in self.children:
                place: Stack = []
                stack.append(place)
                threads.submit(run, place, child)
            threads.shutdown()
        except BaseException:
            self._on_error()
            threads.shutdown()
            raise
        if errors:
            raise errors[0]
