"""How a notebook shows experiences, lists of them, and the context."""

from collections.abc import Iterable, Mapping
from math import inf
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ding_llm._core.kernel import shell

from .markup import clipped, code, counted, details, facts, number, page, pairs
from .rollouts import Rollouts, cards, summary

_COUNTERS = ("total_step", "train_iter", "policy_version", "env_step", "env_episode")
_STARTING_VALUES = {"eval_value": -inf, "last_eval_value": -inf, "last_eval_iter": -1}
_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_shells: WeakSet[Any] = WeakSet()


def attach_tokenizer(experiences: Iterable[Any], tokenizer: Any) -> None:
    """Say which tokenizer decodes these rows, in case they are shown. Whoever makes rows calls it."""
    notebook = shell()
    if notebook is None:
        return
    _tokenizers.update(dict.fromkeys(experiences, tokenizer))
    if notebook not in _shells:
        _shells.add(notebook)
        _show_lists_as_groups(notebook.display_formatter.formatters["text/html"])


def _show_lists_as_groups(formatter: Any) -> None:
    """Have IPython show a plain list of experiences as `Rollouts`, and any other list as it did before.

    `ctx.rollouts` cannot be a `Rollouts` itself, as a checkpoint holds no subclass of a list.
    """

    def html(value: Any) -> Any:
        if hasattr(value, "_repr_html_"):  # A formatter for a type would outrank IPython's own protocol.
            return value._repr_html_()
        if rollouts := _as_rollouts(value):
            return rollouts._repr_html_()
        return earlier(value) if earlier else None

    earlier = formatter.for_type(list, html)


def _as_rollouts(value: Any) -> Rollouts | None:
    """A list of experiences, or of groups of them, as `Rollouts`. None for anything else."""
    if not isinstance(value, list):
        return None
    rows = []
    for item in value:
        group = item if isinstance(item, list) else [item]
        if not all(map(_is_experience, group)):
            return None
        rows += group
    return Rollouts(rows, _tokenizers.get(rows[0])) if rows else None


def _is_experience(value: Any) -> bool:
    """It goes by a property of the class, which imports this module and so cannot be imported here."""
    return hasattr(type(value), "completion_ids")


def experience_html(experience: Any) -> str:
    return page(cards([experience], _tokenizers.get(experience), None, open_tokens=True))


def experience_text(experience: Any) -> str:
    sizes = f"{int(experience.action_mask.sum())} of {len(experience.tokens)} tokens sampled"
    outcome = f"reward {number(experience.reward)}, {experience.finish_reason}"
    return f"<Experience of group {experience.group}: {clipped(repr(experience.completion), 60)}, {outcome}, {sizes}>"


def context_html(ctx: object) -> str:
    rows = []
    for name, value in _fields(ctx).items():
        if name != "fetched" and (rollouts := _as_rollouts(value)):  # Those mostly repeat `rollouts`.
            rows.append((name, details(_brief(value), cards(rollouts, rollouts.tokenizer, 2))))
        elif _is_table(value) and len(value) > 1:
            rows.append((name, details(_brief(value), pairs((key, code(_brief(item))) for key, item in value.items()))))
        else:
            rows.append((name, code(_brief(value))))
    counters = [(name, getattr(ctx, name)) for name in _COUNTERS if hasattr(ctx, name)]
    return page(facts([("", type(ctx).__name__), *counters]), pairs(rows))


def context_text(ctx: object) -> str:
    counters = ", ".join(f"{name}={getattr(ctx, name)}" for name in _COUNTERS if hasattr(ctx, name))
    lines = (f"\n  {name}: {_brief(value)}" for name, value in _fields(ctx).items())
    return f"{type(ctx).__name__}({counters}){''.join(lines)}"


def _fields(ctx: object) -> dict[str, Any]:
    """The context's public fields, without its counters and those that nothing has set."""
    return {
        name: value
        for name, value in vars(ctx).items()
        if not name.startswith("_") and name not in (*_COUNTERS, "workflows") and not _is_unset(name, value)
    }


def _is_unset(name: str, value: Any) -> bool:
    if isinstance(value, Real):
        return value == _STARTING_VALUES.get(name)
    return value is None or (isinstance(value, str | list | dict) and not value)


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or type(value).__module__.startswith("treetensor")


def _brief(value: Any) -> str:
    """The value in a few words."""
    if _is_table(value):
        main = [key for key in ("reward", "total_loss", "grad_norm") if key in value and isinstance(value[key], Real)]
        keys = main or list(value.keys())[:4]
        shown = [f"{key} {number(value[key])}" if isinstance(value[key], Real) else str(key) for key in keys]
        more = f" and {len(value) - len(keys)} more" if len(value) > len(keys) else ""
        return clipped(", ".join(shown), 100) + more
    if rollouts := _as_rollouts(value):
        return summary(rollouts)
    if isinstance(value, list | tuple) and len(value):
        first = getattr(value[0], "prompt", value[0])
        return f"{counted(len(value), type(value[0]).__name__)}, first {_brief(first)}"
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and shape:
        return f"{str(getattr(value, 'dtype', '')).removeprefix('torch.')} {list(shape)}"
    return number(value) if isinstance(value, Real) else clipped(repr(value), 100)
