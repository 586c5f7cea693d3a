"""The state of a whole loop: how far it has come, what its context keeps, and what its middleware hold."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ding_llm._core.log import logger
from ding_llm._core.names import name_of

from . import random_state
from .chain import Declared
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
    kept = {name: getattr(ctx, name) for name in sorted(ctx.kept_keys | {"total_step"}) if ctx.has_attr(name)}
    states = {name: member.state_dict() for name, member in _by_name(members).items()}
    return {"progress": asdict(progress), "context": kept, "middleware": states, "random": random_state.capture()}


def restore(state: Mapping[str, Any], ctx: Context, members: Iterable[Any]) -> Progress:
    for name, value in state["context"].items():
        setattr(ctx, name, value)
    ctx.keep(*state["context"])
    named = _by_name(members)
    saved = state["middleware"]
    for name, member in named.items():
        if name in saved:
            member.load_state_dict(saved[name])
        elif not (isinstance(member, Declared) and member.state_is_optional):
            logger.warning("The checkpoint has no state of %s, which starts afresh.", name)
    for name in saved.keys() - named.keys():
        logger.warning("The checkpoint holds the state of %s, which is not in this chain.", name)
    random_state.restore(state["random"])
    return Progress(**state["progress"])


def has_state(member: Any) -> bool:
    return hasattr(member, "state_dict")


def _by_name(members: Iterable[Any]) -> dict[str, Any]:
    """State is stored by name rather than place, so that a middleware can be added without shifting the others."""
    named = {}
    counts: Counter[str] = Counter()
    for member in members:
        name = name_of(member)
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = member
    return named
