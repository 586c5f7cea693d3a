"""The state of a whole loop: how far it has come, what its context keeps, and what its middleware hold."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ding_llm._core.log import logger
from ding_llm._core.names import name_of

from . import random_state
from .context import Context


@dataclass
class Progress:
    runs: int = 0
    """Calls of `task.run` that have ended normally."""
    steps: int = 0
    """Steps that the present call has behind it."""
    ended: bool = False
    """A middleware has set `finish` in it."""


def collect(progress: Progress, ctx: Context, members: Iterable[Any]) -> dict[str, Any]:
    kept = {name: getattr(ctx, name) for name in sorted(ctx._kept | {"total_step"}) if ctx.has_attr(name)}
    states = {name: each.state_dict() for name, each in _named(members).items()}
    return {"progress": asdict(progress), "context": kept, "middleware": states, "random": random_state.capture()}


def restore(state: Mapping[str, Any], ctx: Context, members: Iterable[Any]) -> Progress:
    for name, value in state["context"].items():
        setattr(ctx, name, value)
    ctx.keep(*state["context"])
    named, saved = _named(members), state["middleware"]
    for name, each in named.items():
        if name in saved:
            each.load_state_dict(saved[name])
        elif not getattr(each, "_is_new_state", False):  # Older checkpoints lack it, and lose nothing by that.
            logger.warning("The checkpoint has no state of %s, which starts afresh.", name)
    for name in saved.keys() - named.keys():
        logger.warning("The checkpoint holds the state of %s, which is not in this chain.", name)
    random_state.restore(state["random"])
    return Progress(**state["progress"])


def has_state(member: Any) -> bool:
    return hasattr(member, "state_dict")


def _named(members: Iterable[Any]) -> dict[str, Any]:
    """By name rather than place, so that a middleware can be added without shifting the others."""
    named, seen = {}, Counter[str]()
    for each in members:
        seen[name := name_of(each)] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = each
    return named
