"""Runs the two halves of a middleware, and keeps the suspended ones on stacks."""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from ding_llm._core.names import name_of
from ding_llm._core.waits import waiting_for

from .context import Context

Step: TypeAlias = Callable[[Any], Any]
"""A middleware. Its argument is the subclass of `Context` that it asks for."""
Half: TypeAlias = Generator[Any, None, Any]
# Work on another thread fills an inner list, so that its place in the order is fixed when it is submitted.
Stack: TypeAlias = list["Half | Stack"]

current_stack: ContextVar[Stack] = ContextVar("current_stack")


def begin(fn: Step, ctx: Context) -> Half | None:
    """Run the forward half; return the backward half, if there is one."""
    result = fn(ctx)
    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(f"Middleware {name_of(fn)} is `async def`, which the task cannot run. Use a plain `def`.")
    if not isinstance(result, Generator):
        return None
    try:
        next(result)
    except StopIteration:
        return None
    return result


def resume(half: Half | None) -> None:
    """Run a backward half. One that has already run does nothing."""
    if half is None:
        return
    try:
        with waiting_for(getattr(half, "__qualname__", name_of(half)).removesuffix(".__call__")):
            next(half)
    except StopIteration:
        return
    half.close()
    raise RuntimeError(f"Middleware {name_of(half)} yields twice. It may yield once, between its two halves.")


def push(stack: Stack, fn: Step, ctx: Context) -> Half | None:
    """Run a forward half. Its backward half goes on `stack`, above those of any middleware that it nests."""
    with _using(stack), waiting_for(name_of(fn)):
        half = begin(fn, ctx)
    if half is not None:
        stack.append(half)
    return half


def unwind(stack: Stack) -> None:
    """Run and remove the backward halves, last first. After an error the rest are closed instead."""
    try:
        with _using(stack):
            while stack:
                top = stack.pop()
                if isinstance(top, list):
                    unwind(top)
                else:
                    resume(top)
    finally:
        discard(stack)


def discard(stack: Stack) -> None:
    """Close the suspended halves, last first, so that their `finally` blocks run."""
    with ExitStack() as closers:
        for item in stack:
            if isinstance(item, list):
                closers.callback(discard, item)
            else:
                closers.callback(item.close)
        stack.clear()


def around(fn: Step, guard: Callable[[], AbstractContextManager[Any]]) -> Step:
    """`fn`, with each of its halves inside `with guard():`."""

    def guarded(ctx: Context) -> Half:
        with guard():
            half = begin(fn, ctx)
        if half is not None:
            with closing(half):
                yield
                with guard():
                    resume(half)

    guarded.__name__ = name_of(fn)
    return guarded


@contextmanager
def _using(stack: Stack) -> Iterator[None]:
    token = current_stack.set(stack)
    try:
        yield
    finally:
        current_stack.reset(token)
