"""What the form needs to know of each key, read from the typed config and the registries."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import gymnasium

from ding_llm.buffer.curriculum.selectors import SELECTORS
from ding_llm.buffer.operators import EXPERIENCE_OPERATORS
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.config import Config
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout.episodes.workflows import workflow_names

Kind = Literal["flag", "option", "number", "text", "names", "entries", "reward", "yaml"]

# By a key, or by a list's key and the field of its entries. Each is read when it is shown, to include late arrivals.
_REGISTERED: dict[str, Callable[[], Iterable[str]]] = {
    "algorithm.name": lambda: PRESETS,
    "algorithm.loss": lambda: POLICY_LOSS_FN,
    "algorithm.advantage": lambda: ADVANTAGE_FN,
    "kl_estimator": lambda: KL_FN,
    "kl_penalty_estimator": lambda: KL_FN,
    "reward": lambda: REWARD_FN,
    "reward.name": lambda: REWARD_FN,
    "workflow": workflow_names,
    "selector": lambda: SELECTORS,
    "priority_fn": lambda: PRIORITY_FUNC,
    "buffer.operators.name": lambda: EXPERIENCE_OPERATORS,
    "env": lambda: sorted(gymnasium.registry, key=lambda name: not name.startswith("ding_llm/")),
}


@dataclass(frozen=True)
class Setting:
    key: str
    """Dotted. For a field of a list's entries, the list's key and then the field's name."""
    kind: Kind
    default: Any
    meaning: str
    options: tuple[Any, ...] = ()
    parts: tuple["Setting", ...] = ()
    """The fields of each entry."""

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    def registered(self) -> list[str]:
        """The names that it can take, beside the user's own."""
        return [name for end, names in _REGISTERED.items() if f".{self.key}".endswith(f".{end}") for name in names()]


@cache
def settings() -> dict[str, Setting]:
    """Every key of the config, in its order."""
    schema = Config.model_json_schema()
    defaults = Config().model_dump() | {"out": None}  # Its default is new in each run.
    return {each.key: each for each in _settings_of(schema, schema["$defs"], "", defaults)}


def covers(prefixes: str, key: str) -> bool:
    """Whether a key is, or is in a section that is, one of those that `prefixes` lists with spaces."""
    return any(f"{key}.".startswith(f"{each}.") for each in prefixes.split())


def _settings_of(model: Any, models: Any, prefix: str, defaults: Mapping[str, Any]) -> Iterable[Setting]:
    for name, field in model["properties"].items():
        if "$ref" in field:
            yield from _settings_of(_target(field, models), models, f"{prefix}{name}.", defaults[name])
            continue
        forms = list(_forms(field))
        types = {each.get("type") for each in forms} - {"null"}
        items: dict[str, Any] = next((each["items"] for each in forms if "items" in each), {})
        options = [option for each in forms for option in each.get("enum", [each["const"]] if "const" in each else [])]
        parts: Iterable[Setting] = ()
        kind: Kind = "yaml"
        if "$ref" in items:
            kind = "reward" if "string" in types else "entries"
            parts = _settings_of(_target(items, models), models, f"{prefix}{name}.", {})
        elif types == {"boolean"}:
            kind, options = ("flag", []) if len(forms) == 1 else ("option", [True, False])
        elif options:
            kind = "option"
        elif types and types <= {"integer", "number"}:
            kind = "number"
        elif types == {"string"}:
            kind = "text"
        elif items.get("type") == "string":
            kind = "names"
        default = defaults.get(name, field.get("default"))
        meaning = field.get("description") or _meaning_in_a_set(prefix + name, models["DataConfig"])
        yield Setting(prefix + name, kind, default, meaning, tuple(options), tuple(parts))


def _meaning_in_a_set(key: str, data: Any) -> str:
    """The schema leaves those fields of a set of problems undescribed that `data` has too."""
    name = key.rpartition(".")[2]
    unset = {"eval.sets.split": "`test`", "eval.sets.subset": "none"}.get(key, f"as `data.{name}`")
    words = data["properties"].get(name, {}).get("description", "")
    return f"{words.partition(' Unset')[0]} Unset: {unset}." if words else ""


def _forms(field: Any) -> Iterable[Any]:
    if union := field.get("anyOf") or field.get("oneOf"):
        for each in union:
            yield from _forms(each)
    else:
        yield field


def _target(field: Any, models: Any) -> Any:
    return models[field["$ref"].rpartition("/")[2]]
