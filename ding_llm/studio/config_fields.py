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
from ding_llm.config.schema import OPTIMIZERS
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout.episodes.workflows import workflow_names

Kind = Literal["flag", "option", "number", "text", "names", "entries", "reward", "yaml"]

# By the end of a key. A registry is read when it is shown, so that names which were registered later appear too.
_REGISTERED: dict[str, Callable[[], Iterable[str]]] = {
    "algorithm.name": lambda: PRESETS,
    "algorithm.loss": lambda: POLICY_LOSS_FN,
    "algorithm.advantage": lambda: ADVANTAGE_FN,
    "kl_estimator": lambda: KL_FN,
    "kl_penalty_estimator": lambda: KL_FN,
    "reward": lambda: REWARD_FN,
    "reward.name": lambda: REWARD_FN,
    "workflow": workflow_names,
    "train.optimizer": lambda: OPTIMIZERS,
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

    @property
    def is_prose(self) -> bool:
        """Whether it is text for the model, in which spaces and line breaks count."""
        return self.name in ("system_prompt", "teacher_hint")

    def choices(self) -> list[str]:
        """What the form offers for it, as text."""
        return [
            str(option).lower() if isinstance(option, bool) else str(option) for option in self.options
        ] or self.registered()

    def registered(self) -> list[str]:
        """The names that it can take, beside the user's own."""
        for suffix, names in _REGISTERED.items():
            if f".{self.key}".endswith(f".{suffix}"):
                return list(names())
        return []


@cache
def settings() -> dict[str, Setting]:
    """Every key of the config, in its order."""
    schema = Config.model_json_schema()
    defaults = Config().model_dump() | {"out": None}  # Its default is new in each run.
    return {setting.key: setting for setting in _settings_of(schema, schema["$defs"], "", defaults)}


def _settings_of(model: Any, models: Any, prefix: str, defaults: Mapping[str, Any]) -> Iterable[Setting]:
    """The settings of one model of the JSON schema. `models` has all of them, by name."""
    for name, field in model["properties"].items():
        key = prefix + name
        if "$ref" in field:
            yield from _settings_of(_referenced(field, models), models, f"{key}.", defaults[name])
            continue
        alternatives = list(_alternatives(field))
        kind, options = _kind_and_options(alternatives)
        if key.endswith(("rollout.stop", "agent_command")):  # Their strings may hold commas, spaces and line breaks.
            kind = "yaml"
        items = _items(alternatives)
        parts = tuple(_settings_of(_referenced(items, models), models, f"{key}.", {})) if "$ref" in items else ()
        default = defaults.get(name, field.get("default"))
        meaning = field.get("description") or _meaning_in_a_set(key, models["DataConfig"])
        yield Setting(key, kind, default, meaning, options, parts)


def _kind_and_options(alternatives: list[Any]) -> tuple[Kind, tuple[Any, ...]]:
    """Which widget takes a field, and the values to choose from, if they are fixed."""
    types = {schema.get("type") for schema in alternatives} - {"null"}
    items = _items(alternatives)
    options = []
    for schema in alternatives:
        if "enum" in schema:
            options += schema["enum"]
        elif "const" in schema:
            options.append(schema["const"])
    if "$ref" in items:
        return ("reward" if "string" in types else "entries"), ()
    if types == {"boolean"}:
        may_be_unset = len(alternatives) > 1
        return ("option", (True, False)) if may_be_unset else ("flag", ())
    if options:
        return "option", tuple(options)
    if types and types <= {"integer", "number"}:
        return "number", ()
    if types == {"string"}:
        return "text", ()
    if items.get("type") == "string":
        return "names", ()
    return "yaml", ()


def _meaning_in_a_set(key: str, data_model: Any) -> str:
    """The description of a task set's field, from the key of the same name in `data`."""
    name = key.rpartition(".")[2]
    unset = {"eval.sets.split": "`test`", "eval.sets.subset": "none"}.get(key, f"as `data.{name}`")
    description = data_model["properties"].get(name, {}).get("description", "")
    return f"{description.partition(' Unset')[0]} Unset: {unset}." if description else ""


def _alternatives(field: Any) -> Iterable[Any]:
    """The members of a union, or else the field itself."""
    if union := field.get("anyOf") or field.get("oneOf"):
        for member in union:
            yield from _alternatives(member)
    else:
        yield field


def _items(alternatives: list[Any]) -> dict[str, Any]:
    """The schema of a list's items. Empty for a field that is no list."""
    return next((schema["items"] for schema in alternatives if "items" in schema), {})


def _referenced(field: Any, models: Any) -> Any:
    return models[field["$ref"].rpartition("/")[2]]
