"""How a notebook shows experiences, lists of them, and the context."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ding_llm._core.kernel import shell

from .markup import clipped, code, counted, details, facts, number, page, pairs
from .rollouts import Rollouts, cards

_COUNTERS = ("total_step", "train_iter", "policy_version", "env_step", "env_episode")
_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_shells: WeakSet[Any] = WeakSet()


def attach_tokenizer(experiences: Iterable[Any], tokenizer: Any) -> None:
    """Say which tokenizer decodes these rows, in case they are shown. Whoever makes rows calls it."""
    if shell() is not None:
        remember(experiences, tokenizer)


def remember(experiences: Iterable[Any], tokenizer: Any) -> None:
    """Note whose tokens these are, and have this kernel show plain lists of experiences as groups."""
    _tokenizers.update(dict.fromkeys(experiences, tokenizer))
    if shell() not in _shells:
        _shells.add(shell())
        # ctx.rollouts must stay a plain list, as a checkpoint holds no subclass of one.
        earlier = shell().display_formatter.formatters["text/html"].for_type(list, lambda value: html(value))

        def html(value: Any) -> Any:
            if hasattr(value, "_repr_html_"):
                return value._repr_html_()
            if found := _experiences(value):
                return found._repr_html_()
            return earlier and earlier(value)


def _experiences(value: Any) -> Rollouts | None:
    """Of a list of experiences, or of groups of them."""
    if not isinstance(value, list):
        return None
    found = []
    for row in (row for item in value for row in (item if isinstance(item, list) else [item])):
        if not hasattr(type(row), "completion_ids"):
            return None
        found.append(row)
    return Rollouts(found, _tokenizers.get(found[0])) if found else None


def experience_html(experience: Any) -> str:
    return page(cards([experience], _tokenizers.get(experience), None, open_tokens=True))


def experience_text(experience: Any) -> str:
    sizes = f"{int(experience.action_mask.sum())} of {len(experience.tokens)} tokens sampled"
    outcome = f"reward {number(experience.reward)}, {experience.finish_reason}"
    return f"<Experience of group {experience.group}: {clipped(repr(experience.completion), 60)}, {outcome}, {sizes}>"


def context_html(ctx: Any) -> str:
    rows = []
    for name, value in _fields(ctx).items():
        if found := _experiences(value):
            rows.append((name, details(_brief(value), cards(found, found.tokenizer, 2))))
        elif _is_table(value) and len(value) > 1:
            rows.append((name, details(_brief(value), pairs((key, code(_brief(each))) for key, each in value.items()))))
        else:
            rows.append((name, code(_brief(value))))
    counters = [(name, getattr(ctx, name)) for name in _COUNTERS if hasattr(ctx, name)]
    return page(facts([("", type(ctx).__name__), *counters]), pairs(rows))


def context_text(ctx: Any) -> str:
    counters = ", ".join(f"{name}={getattr(ctx, name)}" for name in _COUNTERS if hasattr(ctx, name))
    lines = (f"\n  {name}: {_brief(value)}" for name, value in _fields(ctx).items())
    return f"{type(ctx).__name__}({counters}){''.join(lines)}"


def _fields(ctx: Any) -> dict[str, Any]:
    """Without those that nothing has set."""
    unset = {"eval_value": -float("inf"), "last_eval_value": -float("inf"), "last_eval_iter": -1}
    return {
        name: value
        for name, value in vars(ctx).items()
        if not name.startswith("_") and name not in (*_COUNTERS, "workflows") and value is not None
        if not (isinstance(value, Real) and value == unset.get(name))
        if not (isinstance(value, str | list | dict) and not value)
    }


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) or type(value).__module__.startswith("treetensor")


def _brief(value: Any) -> str:
    if _is_table(value):
        main = [key for key in ("reward", "total_loss", "grad_norm") if key in value and isinstance(value[key], Real)]
        keys = main or list(value.keys())[:4]
        shown = [f"{key} {number(value[key])}" if isinstance(value[key], Real) else str(key) for key in keys]
        return clipped(", ".join(shown), 100) + f" and {len(value) - len(keys)} more" * (len(value) > len(keys))
    if found := _experiences(value):
        return repr(found).partition("\n")[0].removeprefix("Rollouts: ")
    if isinstance(value, list | tuple) and len(value):
        first = getattr(value[0], "prompt", value[0])
        return f"{counted(len(value), type(value[0]).__name__)}, first {_brief(first)}"
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"{str(getattr(value, 'dtype', '')).removeprefix('torch.')} {list(shape)}"
    return number(value) if isinstance(value, Real) else clipped(repr(value), 100)
