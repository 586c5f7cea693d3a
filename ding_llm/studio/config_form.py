"""Describes the form, which `config_form.js` draws: its sections, and each field with its text and its messages."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ding_llm._core.log import printable
from ding_llm._core.yaml_text import as_yaml
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.config.checks import Finding
from ding_llm.config.schema import covers
from ding_llm.scrub import scrubbed

from .config_draft import Resolved
from .config_editor import GPUS, SCALES_BATCH, Editor, as_text, is_list_of_entries
from .config_fields import Setting, settings
from .derived import parse_priority_fn_args

Field: TypeAlias = dict[str, Any]

# The keys at the top of the form, each with its title and with what to show while it is empty.
_FIRST_RUN = {
    "model.path": ("Model", "A Hub id or a folder"),
    "algorithm.name": ("Algorithm", ""),
    "data.path": ("Data", "A file, a folder or a Hub id"),
    "reward": ("Reward", "numeric, or file.py:function"),
    "data.expert_path": ("Expert examples", ""),
    "algorithm.teacher_path": ("Teacher", ""),
    "rollout.prompts_per_step": ("Problems in a step", ""),
    "rollout.samples_per_prompt": ("Replies to each", ""),
    "train.rows_per_batch": ("Rows in a step", ""),
    "rollout.max_new_tokens": ("Longest reply", ""),
    "train.lr": ("Learning rate", ""),
    "train.steps": ("Steps", "By data.epochs, or one pass"),
    "out": ("Run folder", "A new one in runs/"),
}
# The keys and config sections in each section of the form. The last takes all that are left.
_SECTIONS = {
    "Model and LoRA": "model lora",
    "Data": "data",
    "Rewards and environments": (
        "env env_args tools agent agent_command workflow workflow_args workflows "
        "reward_workers reward_timeout_s reward_concurrency"
    ),
    "Algorithm": "algorithm critic",
    "Sampling": "rollout",
    "Training": "train",
    "Buffer and replay": "buffer",
    "Evaluation": "eval",
    "Resources": "distributed vllm",
    "Checkpoints, logging and the rest": "",
}
# What people search for, where neither the key nor its description has those words.
_ALSO_CALLED = {
    "rollout.prompts_per_step": "batch size",
    "rollout.samples_per_prompt": "batch size, group size, number of generations",
    "rollout.max_new_tokens": "completion length, response length",
    "train.rows_per_batch": "batch size",
    "train.groups_per_batch": "batch size",
    "train.minibatches": "mini-batch size",
    "train.tokens_per_microbatch": "micro-batch size, per device, gradient accumulation",
    "train.activation_checkpointing": "gradient checkpointing",
    "train.schedule": "scheduler",
    "algorithm.kl_coef": "beta",
    "algorithm.loss_args": "clip range, epsilon, beta",
    "checkpoint.every": "save steps",
    "distributed.learners": "FSDP, multi-GPU",
    "distributed.max_staleness": "async",
    "model.frozen_dtype": "QLoRA, quantization, 4-bit",
    "model.autocast": "mixed precision",
    "eval.path": "validation set, test set",
    "data.path": "dataset",
    "out": "output directory",
}
# The fields of an entry that are shown at once.
_MAIN_PARTS = ("path", "name", "subset", "split", "prompt_key", "answer_key", "weight", "args")
# While these are empty, the form has only just begun, which is no mistake to mark.
_NEEDED = ("model.path", "data.path")


def describe(editor: Editor, resolved: Resolved, findings: Sequence[Finding]) -> dict[str, Any]:
    """The whole form. A key that does not apply is `hidden`, and still there for the search to name."""
    draft = editor.draft
    fields = {key: _field(setting, key, draft.values, key) for key, setting in settings().items()}
    for key, field in fields.items():
        title, hint = _FIRST_RUN.get(key, ("", ""))
        field.update(title=title, hidden=key in resolved.hidden, also=_ALSO_CALLED.get(key, ""))
        field["placeholder"] = hint or field["placeholder"]
    if (priority_fn := resolved.cfg.buffer.replay.priority_fn) in PRIORITY_FUNC:
        defaults = as_yaml(parse_priority_fn_args(None, priority_fn), one_line=True).strip()
        fields["buffer.replay.priority_fn_args"]["placeholder"] = defaults
    unknown = [_unknown_field(key, value) for key, value in draft.unknown.items()]
    shown = [*unknown, *(field for field in fields.values() if not field["hidden"])]
    _attach([finding for finding in findings if finding.key not in _NEEDED or finding.key in draft.values], shown)

    sections = [
        {"title": "Keys that the config does not have", "fields": unknown, "folds": False},
        {"title": "A first run", "fields": [fields.pop(key) for key in _FIRST_RUN], "folds": False},
    ]
    for title, prefixes in _SECTIONS.items():
        keys = [key for prefix in prefixes.split() for key in fields if covers([prefix], key)] or list(fields)
        own = _resource_fields(editor) if title == "Resources" else []
        sections.append({"title": title, "fields": own + [fields.pop(key) for key in keys], "folds": True})
    return {"applied": editor.applied, "sections": sections}


def walk(fields: Sequence[Field]) -> Iterator[Field]:
    """The fields, and those of their entries."""
    for field in fields:
        yield field
        for entry in field.get("entries", ()):
            yield from walk(entry["main"] + entry["more"])


def _field(setting: Setting, place: str, holder: dict[str, Any], name: str) -> Field:
    value = holder.get(name, setting.default)
    is_set = name in holder and (value is not None or setting.default is not None)
    field = _plain_field(place, name, setting.meaning.replace("`", ""))
    field.update(placeholder=_default_in_words(setting), isSet=value != setting.default)
    if is_list_of_entries(setting, value):
        entries = [_entry(setting, f"{place}.{index}", entry) for index, entry in enumerate(value or [])]
        return field | {"widget": "list", "entries": entries}
    if setting.kind == "flag" and isinstance(value, bool):
        return field | {"widget": "flag", "value": value}
    text = as_text(setting, value) if is_set else ""
    is_mapping = isinstance(setting.default, dict) or setting.name.endswith("args")
    has_lines = "\n" in text or is_mapping or setting.is_prose
    choices = ["true", "false"] if setting.kind == "flag" else setting.choices()
    field.update(widget="lines" if has_lines else "text", value=text, choices=choices)
    return field | {"canAdd": setting.kind == "reward" and not isinstance(value, list | dict)}


def _entry(setting: Setting, place: str, entry: dict[str, Any]) -> dict[str, Any]:
    fields = {part.name: _field(part, f"{place}.{part.name}", entry, part.name) for part in setting.parts}
    main = [fields.pop(name) for name in _MAIN_PARTS if name in fields]
    return {"place": place, "main": main, "more": list(fields.values())}


def _plain_field(place: str, label: str, meaning: str, **more: Any) -> Field:
    return {"place": place, "label": label, "meaning": meaning, "messages": [], "widget": "text", **more}


def _unknown_field(key: str, value: Any) -> Field:
    text = as_text(None, scrubbed({"args": {key: value}})["args"][key])
    return _plain_field(key, key, "", widget="unknown", value=printable(text))


def _resource_fields(editor: Editor) -> list[Field]:
    meaning = "To check that the learners and collectors fit. It is not part of the config."
    gpus = _plain_field(GPUS, "", meaning, title="GPUs at hand", value=editor.gpus_text, placeholder="Not checked")
    if editor.gpus_text and not editor.gpus:
        gpus["messages"].append({"tone": "warning", "text": "Give a whole number above 0."})
    meaning = "train.groups_per_batch or train.rows_per_batch, if set, then changes with distributed.learners."
    title = "Keep the batch size per learner"
    return [gpus, _plain_field(SCALES_BATCH, "", meaning, title=title, widget="flag", value=editor.draft.scales_batch)]


def _attach(findings: Sequence[Finding], fields: Sequence[Field]) -> None:
    """Give each finding to the innermost field that holds its place."""
    by_place = {field["place"]: field for field in walk(fields)}
    for finding in findings:
        if holders := [place for place in by_place if covers([place], finding.key or "")]:
            message = {"tone": "error" if finding.blocks else "warning", "text": printable(finding.text)}
            by_place[max(holders, key=len)]["messages"].append(message)


def _default_in_words(setting: Setting) -> str:
    if setting.default not in (None, [], {}):
        return as_text(setting, setting.default)
    _, found, words = setting.meaning.partition("Unset: ")
    if found:
        return words.replace("`", "").removesuffix(".")
    if setting.kind != "yaml":
        return "unset"
    takes_list = setting.default == [] or setting.name in ("tools", "agent_command")
    return 'none; write ["one", "another"]' if takes_list else "none; write key: value"
