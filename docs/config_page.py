"""Rewrites the tables of reference/config.md. Run it after a change to ding_llm/config/schema.py."""

import json
from collections import defaultdict
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from ding_llm.config.schema import Config, OperatorConfig, RewardEntry, TasksetEntry, all_keys

PAGE = Path(__file__).parent / "reference/config.md"
MARK = "<!-- config_page.py writes all that follows. -->\n"
# The entries of `workflows` have the top level's own keys, which its description names.
ENTRIES = {
    "Entries of `reward`": RewardEntry,
    "Entries of `data.tasksets` and `eval.sets`": TasksetEntry,
    "Entries of `buffer.operators` and `data.pipeline.operators`": OperatorConfig,
}
_WORDS = {bool: "flag", int: "integer", float: "number", str: "text", list: "list", dict: "mapping", tuple: "pair"}
_SIGNS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def page() -> str:
    """The page as it should be: its own introduction, and a table for each section and each kind of list entry."""
    sections: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for key, field in all_keys().items():
        sections[key.partition(".")[0] if "." in key else "Top level"][key] = field
    sections |= {title: entry.model_fields for title, entry in ENTRIES.items()}
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(_table(title, fields) for title, fields in sections.items())


def _table(title: str, fields: dict[str, FieldInfo]) -> str:
    rows = [
        f"| `{key}` | {_kind(field.annotation, field.metadata)} | {_default(field)} | {_meaning(key, field)} |\n"
        for key, field in fields.items()
    ]
    return f"\n## {title}\n\n| key | type | default | meaning |\n|---|---|---|---|\n{''.join(rows)}"


def _kind(annotation: Any, rules: list[Any]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kind(arguments[0], [*arguments[1:], *rules])
    if origin in (Union, UnionType):
        return " or ".join(_kind(member, rules) for member in arguments if member is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    # A FieldInfo among the rules holds further ones.
    rules = [rule for entry in rules for rule in getattr(entry, "metadata", [entry])]
    # Of two bounds on one side, the later is the narrower.
    bounds = {
        name[0]: f" {sign} {getattr(rule, name):g}"
        for rule in rules
        for name, sign in _SIGNS.items()
        if hasattr(rule, name)
    }
    return _WORDS[origin or annotation] + ",".join(bounds.values())


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _meaning(key: str, field: FieldInfo) -> str:
    if field.description:
        return " ".join(field.description.split())
    if f"data.{key}" not in all_keys(Config):
        raise ValueError(f"The key {key} has no description. Give it a docstring in schema.py.")
    return f"As `data.{key}`."


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
