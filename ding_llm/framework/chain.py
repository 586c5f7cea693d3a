"""What a middleware declares, and the check that a chain of them can work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ding_llm._core.names import name_of
from ding_llm.errors import InputError

from .groups import Serial
from .halves import Step


class Declared:
    """The part of `Middleware` that the task looks at."""

    reads: tuple[str, ...] = ()
    # None: unknown, so it may supply anything.
    writes: tuple[str, ...] | None = None
    saves_on_stop = False
    """Whether it needs `on_stop`, for which the task keeps each step undoable."""

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        """Called as a run begins. Returns those of the other steps that it will run by itself."""
        return ()

    def around_run(self, ctx: Any) -> AbstractContextManager[Any]:
        """Entered before the first step of each `task.run`, and left however that ends."""
        return nullcontext()

    def on_step_end(self, ctx: Any) -> None:
        """Called after the last backward half of each step."""

    def at_rest(self, ctx: Any) -> None:
        """Called after all `on_step_end` hooks, when the state of all middleware agrees. It must change none."""

    def on_checkpoint(self, ctx: Any) -> None:
        """Called before the task's state is taken, to finish work that is under way."""

    def on_evaluation(self, ctx: Any) -> None:
        """Called right after an evaluation, while the weights are still those that were scored."""

    def on_held_out(self, evaluator: Any) -> None:
        """Called at an evaluation, for whatever fetches training data to name it: `evaluator.compare_with(rows)`."""

    def on_stop(self, ctx: Any) -> None:
        """Called when an error or a signal ends the run, if all state is still, or again, the last finished step's."""

    def on_finish(self, ctx: Any) -> None:
        """Called once when `task.run` ends normally, whatever ended it."""

    def close(self) -> None:
        """Called when the task stops, also after an error."""


def flatten(steps: Iterable[Step]) -> Iterator[Any]:
    """The middleware themselves, out of any groups and `task.wrap` nests."""
    for step in steps:
        if isinstance(step, Serial):
            yield from flatten(step.members)
        elif hasattr(step, "_nested"):
            yield from flatten([step._nested])
        else:
            yield step


def remaining(steps: Sequence[Step]) -> list[int]:
    """The places of the steps that no other takes over."""
    taken: set[int] = set()
    for at, step in enumerate(steps):
        if isinstance(step, Declared):
            taken.update(map(id, step.take_over(steps[:at], steps[at + 1 :])))
    return [at for at, step in enumerate(steps) if id(step) not in taken]


def declared_writes(step: Any) -> tuple[str, ...] | None:
    return step.writes if isinstance(step, Declared) else None


def check_chain(steps: Iterable[Step], ctx: Any) -> None:
    """Refuse a chain in which a middleware reads a field that nothing before it supplies."""
    chain = list(flatten(steps))
    supplied: set[str] = set()
    for place, step in enumerate(chain):
        for need in step.reads if isinstance(step, Declared) else ():
            fields = need.split("|")
            if any(each in supplied or getattr(ctx, each.partition(".")[0], None) is not None for each in fields):
                continue
            later = chain[place + 1 :]
            problem = f"{name_of(step)} reads ctx.{' or ctx.'.join(fields)}"
            writers = (name_of(each) for each in later if set(fields) & set(declared_writes(each) or ()))
            if writer := next(writers, None):
                raise InputError(f"{problem}, which {writer} writes only after it. Use {writer} first.")
            # An undeclared function further on may write the field and keep it for the next iteration.
            if all(declared_writes(each) is not None for each in later):
                raise InputError(f"{problem}, but no middleware writes it. Add one that does before it.")
        writes = declared_writes(step)
        if writes is None:
            return
        supplied.update(writes)
