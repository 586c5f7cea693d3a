"""What a middleware declares, and the check that a chain of them can work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from ding_llm._core.names import name_of
from ding_llm.errors import InputError

from .context import Context
from .groups import Group
from .halves import Step


class Declared:
    """The part of `Middleware` that the task looks at: its attributes and its hooks."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] | None = None
    """None: unknown, so it may supply anything."""
    # These two have no default, which would get in the way of a subclass that is a dataclass or a torch module.
    children: Sequence[Step]
    """The steps that it runs by itself, if any. They get the task's hooks too."""
    policy: Any
    """The policy that it samples from, trains or saves, if any."""
    saves_children = False
    """Whether its state is known to hold that of its children."""
    saves_on_stop = False
    """Whether it needs `on_stop`, for which the task keeps each step undoable."""
    state_is_optional = False
    """Whether a checkpoint may lack its state without a loss."""

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        """Called as a run begins. Returns those of the other steps that it will run by itself."""
        return ()

    def undo_parts(self) -> Sequence[Any]:
        """The objects whose `state_dict` is taken before a step, and loaded again if the step fails."""
        return [self]

    def go_on_from(self, earlier: Self) -> None:
        """Called if it takes the place of `earlier` in a run that goes on, as when a notebook rebuilds the chain."""

    def around_run(self, ctx: Context) -> AbstractContextManager[Any]:
        """Entered before the first step of each `task.run`, and left however that ends."""
        return nullcontext()

    def on_step_end(self, ctx: Context) -> None:
        """Called after the last backward half of each step."""

    def at_rest(self, ctx: Context) -> None:
        """Called after all `on_step_end` hooks, when the state of all middleware agrees. It must change none."""

    def on_checkpoint(self, ctx: Context) -> None:
        """Called before the task's state is taken, to finish work that is under way."""

    def on_evaluation(self, ctx: Context) -> None:
        """Called right after an evaluation, while the weights are still those that were scored."""

    def on_held_out(self, evaluator: Any) -> None:
        """Called at an evaluation, for whatever fetches training data to name it: `evaluator.compare_with(rows)`."""

    def on_stop(self, ctx: Context) -> None:
        """Called when an error or a signal ends the run, if all state is still, or again, the last finished step's."""

    def on_finish(self, ctx: Context) -> None:
        """Called once when `task.run` ends normally, whatever ended it."""

    def close(self) -> None:
        """Called when the task stops, also after an error."""


def flatten(steps: Iterable[Step]) -> Iterator[Any]:
    """The middleware themselves, out of the groups that `task.serial`, `parallel` and `wrap` make."""
    for step in steps:
        if isinstance(step, Group):
            yield from flatten(step.children)
        else:
            yield step


def walk(steps: Iterable[Step]) -> list[Any]:
    """Each middleware once, followed by its children at any depth."""
    found = {}
    for step in flatten(steps):
        found[id(step)] = step
        found |= {id(child): child for child in walk(children_of(step))}
    return list(found.values())


def children_of(step: Any) -> Sequence[Step]:
    # A user's middleware may have another use for the name, as a torch module has.
    children = getattr(step, "children", ())
    if isinstance(step, Declared) and isinstance(children, list | tuple):
        return [child for child in children if callable(child)]
    return ()


def offer_take_over(steps: Sequence[Step]) -> list[int]:
    """Let each step take others over, and return the indices of those that are left to run."""
    taken: set[int] = set()
    for index, step in enumerate(steps):
        if isinstance(step, Declared):
            taken.update(map(id, step.take_over(steps[:index], steps[index + 1 :])))
    return [index for index, step in enumerate(steps) if id(step) not in taken]


def declared_writes(step: Any) -> tuple[str, ...] | None:
    return step.writes if isinstance(step, Declared) else None


def check_chain(steps: Iterable[Step], ctx: Context) -> None:
    """Refuse a chain in which a middleware reads a field that nothing before it supplies."""
    chain = list(flatten(steps))
    supplied: set[str] = set()
    for index, step in enumerate(chain):
        reads = step.reads if isinstance(step, Declared) else ()
        for alternatives in reads:
            fields = alternatives.split("|")
            if not any(field in supplied or _is_set(ctx, field) for field in fields):
                _refuse_missing(step, fields, later=chain[index + 1 :])
        writes = declared_writes(step)
        if writes is None:
            return
        supplied.update(writes)


def _is_set(ctx: Context, field: str) -> bool:
    return getattr(ctx, field.partition(".")[0], None) is not None


def _refuse_missing(step: Step, fields: list[str], later: Sequence[Step]) -> None:
    problem = f"{name_of(step)} reads ctx.{' or ctx.'.join(fields)}"
    for other in later:
        if set(fields) & set(declared_writes(other) or ()):
            raise InputError(f"{problem}, which {name_of(other)} writes only after it. Use {name_of(other)} first.")
    # An undeclared function further on may write the field and keep it for the next iteration.
    if all(declared_writes(other) is not None for other in later):
        raise InputError(f"{problem}, but no middleware writes it. Add one that does before it.")
