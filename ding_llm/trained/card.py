"""The README.md of an exported model. It is meant to be published, so it names no path, address or secret."""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

from ding_llm import __version__
from ding_llm._core.log import printable
from ding_llm._core.yaml_text import as_yaml
from ding_llm.config import Config
from ding_llm.config.schema import all_keys, covers
from ding_llm.display.eval_table import as_table
from ding_llm.errors import InputError
from ding_llm.model.architecture import auto_class
from ding_llm.model.source import ModelSource
from ding_llm.policies.presets import PRESETS
from ding_llm.runs.lines import Records
from ding_llm.scrub import holds_args
from ding_llm.storage import loop_format

from .saved import SavedModel, is_hub_id, value_at

# The settings that decide what a run learns. The others say where it ran and what it wrote.
_SHOWN = (
    *("algorithm", "train", "rollout", "lora", "critic", "data", "eval", "reward", "seed"),
    *("env", "env_args", "agent", "workflow", "model.frozen_dtype", "model.train_vision", "distributed.max_staleness"),
)
_SHOWN_AT_DEFAULT = ("algorithm.name", "train.lr", "seed")
_ONLINE_SIZES = ("rollout.prompts_per_step", "rollout.samples_per_prompt", "rollout.max_new_tokens")
_PROMPT_TEXTS = ("system_prompt", "stop", "chat_template_kwargs", "teacher_hint")
_LEFT_OUT = "..."


def model_card(
    saved: SavedModel, name: str, merged: bool, origin: str | None, exported: ModelSource, rounding: str
) -> str:
    """`origin` is the published model that the weights go back to, and `rounding` says what the export did to them."""
    header: dict[str, Any] = {"library_name": "transformers" if merged else "peft"}
    header["pipeline_tag"] = "image-text-to-text" if exported.is_multimodal else "text-generation"
    header["tags"] = ["ding_llm"]
    base = origin if merged else saved.base
    if base and is_hub_id(base):
        header["base_model"] = base
        header["base_model_relation"] = "finetune" if merged else "adapter"
    train_iter = _train_iter(saved)
    parts = [
        f"---\n{as_yaml(header)}---",
        f"# {_as_text(name)}",
        _summary(saved, merged, base, train_iter),
        rounding,
        *_scores(saved, train_iter),
        "## Loading it",
        _fenced(_loading_code(saved, name, merged, exported), "python"),
        *_settings(saved),
    ]
    return printable("\n\n".join(parts)) + "\n"


def _summary(saved: SavedModel, merged: bool, base: str | None, train_iter: int | None) -> str:
    start = _as_text(base) if base and is_hub_id(base) else "a local model"
    text = f"{'This model was trained from' if merged else 'This is a LoRA adapter for'} {start}"
    if base != saved.base and base is not None:
        text += ", by way of an earlier run"
    text += f". It was exported by ding\\_llm {__version__}."
    if algorithm := saved.setting("algorithm.name"):
        text += f" The algorithm was {_as_text(str(algorithm))}"
        if train_iter is not None:
            steps = [line.get("step") for line in _log(saved, "metrics") if line.get("train_iter") == train_iter]
            text += f", and these are the weights after update {train_iter}"
            text += f", in step {steps[0]}" if steps else ""
        text += "."
    if saved.own_parts:
        text += f" A script gave the run its own {' and '.join(map(_as_text, sorted(saved.own_parts)))}, "
        text += "which the settings do not describe."
    if merged and saved.was_trained_with_lora:
        text += " A LoRA adapter was trained, and is merged into the weights."
    if saved.has_nf4_base:
        text += " It was trained on the base model quantised to nf4, "
        text += "whose values these weights keep." if merged else "so load that in nf4 too."
    return text


def _scores(saved: SavedModel, train_iter: int | None) -> Iterator[str]:
    """The evaluations before training and of these very weights."""
    if saved.run is None:
        return
    yield "## Held-out scores"
    evaluations = {line.get("train_iter"): line for line in _log(saved, "evals")}
    if train_iter not in evaluations:
        yield "The run's files hold no evaluation of these weights."
        return
    yield "The run measured these itself, before the export."
    if _is_best(saved):
        yield "These weights were chosen for the best of these scores, which is therefore likely to be too high."
    for title, number in {"Before training": 0, "These weights": train_iter}.items():
        if number in evaluations:
            yield f"{title}:"
            yield _fenced(re.sub(r"(?<=rewards/)\S*[/\\]", "", as_table(evaluations[number])), "text")


def _train_iter(saved: SavedModel) -> int | None:
    """The optimizer steps that made these weights, if the run's files tell."""
    if saved.run is None:
        return None
    place = Path(saved.weights).relative_to(saved.run).as_posix()
    if numbered := re.fullmatch(r"checkpoints/iteration_(\d+)", place):
        return int(numbered[1])
    if _is_best(saved):
        with suppress(OSError, ValueError):
            best = float((saved.run / ".best_score").read_text())
            return next((line["train_iter"] for line in _log(saved, "evals") if _ranking_score(line) == best), None)
    if place not in ("model", "checkpoints/final"):
        return None
    with suppress(OSError, ValueError, KeyError, InputError):
        return int(loop_format.read(saved.run / "checkpoints" / "final")["train_iter"])
    return next((line.get("train_iter") for line in reversed(_log(saved, "metrics"))), None)


def _is_best(saved: SavedModel) -> bool:
    return Path(saved.weights).parts[-2:] == ("checkpoints", "eval")


def _ranking_score(line: dict[str, Any]) -> float:
    """The score by which `CkptSaver` ranked this line of evals.jsonl."""
    if line.get("reward") is None:
        return -inf if line.get("loss") is None else -float(line["loss"])
    return float(min(line["reward"], line.get("reward_floor", inf)) if line.get("unscored") else line["reward"])


def _log(saved: SavedModel, name: str) -> list[dict[str, Any]]:
    return Records(saved.run / f"{name}.jsonl").read() if saved.run else []


def _loading_code(saved: SavedModel, name: str, merged: bool, exported: ModelSource) -> str:
    loader = auto_class(exported.config).__name__
    imports = [loader, "AutoTokenizer"]
    options = ""
    if getattr(exported.config.get_text_config(), "attn_logit_softcapping", None):
        options += ', attn_implementation="eager"'  # The default attention leaves that cap out.
    if saved.has_nf4_base and not merged:
        imports.append("BitsAndBytesConfig")
        options += ', quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
    return (
        f"from transformers import {', '.join(imports)}\n\n"
        f"path = {name!r}  # This folder, or its Hub id.\n"
        "tokenizer = AutoTokenizer.from_pretrained(path)\n"
        f"model = {loader}.from_pretrained(path{options})"
    )


def _settings(saved: SavedModel) -> Iterator[str]:
    if saved.run is None:
        return
    preset = PRESETS.get(str(saved.setting("algorithm.name")))
    sizes = _ONLINE_SIZES if preset and preset.data == "problems" else ("train.rows_per_batch",)
    defaults = Config().model_dump(mode="json")
    shown = {}
    for key in all_keys():
        value = saved.setting(key)
        is_default = value == value_at(defaults, key)
        if covers(_SHOWN, key) and value is not None and (key in (*_SHOWN_AT_DEFAULT, *sizes) or not is_default):
            shown[key] = _public(value, key.split("."))
    yield "## Settings"
    yield "The others had their defaults. Paths are cut to their last part, and free-form arguments to their numbers."
    yield _fenced(as_yaml(shown), "yaml")


def _public(value: Any, keys: list[str]) -> Any:
    """A setting, under these keys, without what could tell of the machine or the people that ran it."""
    if isinstance(value, dict):
        entries = {key: item for key, item in value.items() if item not in (None, [], {})}
        return {key: _public(item, [*keys, str(key)]) for key, item in entries.items()}
    if isinstance(value, list):
        return [_public(item, keys) for item in value]
    if not isinstance(value, str):
        return value
    is_free_form = keys[0] != "algorithm" and any(holds_args(key) or key == "tools" for key in keys)
    if is_free_form or ("://" in value and keys[-1] not in _PROMPT_TEXTS):
        return _LEFT_OUT
    if _is_from_the_hub(keys[-1], value) or any(key in _PROMPT_TEXTS for key in keys):
        return value
    return re.split(r"[/\\]", value.rstrip("/\\"))[-1]


def _is_from_the_hub(key: str, value: str) -> bool:
    """Whether a path is a Hub id, as far as its form tells."""
    is_file = re.search(r"\.[a-z]+$", value) is not None
    return key.endswith("path") and is_hub_id(value) and not is_file and not Path(value.partition("/")[0]).exists()


def _as_text(text: str) -> str:
    """On one line, with all that Markdown or HTML could act on escaped."""
    return re.sub(r"[\\`*_{}\[\]<>()#!|&~$@:]", r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str, language: str) -> str:
    """A code block that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
