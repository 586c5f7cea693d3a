"""Each name of ours in names.md exists, and so does each of TRL's, of which none is missing."""

import inspect
import re
import runpy
from functools import cache, reduce
from importlib import import_module
from importlib.resources import files

import manual
import pytest

from ding_llm import buffer, cli
from ding_llm.config import load_config
from ding_llm.config.foreign_keys import TRL
from ding_llm.config.schema import all_keys
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS, build_advantage, build_loss

PAGE = "docs/reference/names.md"
PUBLIC = ["framework", "middleware", "buffer", "data", "rewards", "policies"]
PUBLIC += ["policies.losses", "policies.advantages", "policies.kl"]
# What a config key, or the file of metrics, takes as names.
CHOICES = {
    "algorithm.name": PRESETS,
    "algorithm.loss": POLICY_LOSS_FN,
    "algorithm.advantage": ADVANTAGE_FN,
    "algorithm.kl_estimator": KL_FN,
    "buffer.replay.priority_fn": buffer.PRIORITY_FUNC,
    "buffer.operators": buffer.EXPERIENCE_OPERATORS,
    "data.selector": buffer.SELECTORS,
    "metrics.jsonl": manual.documented_metrics(),
}


def found(name):
    """The module or public object that a dotted name means, or None."""
    head, *rest = name.split(".")
    if head == "ding_llm":
        return import_module(name)
    modules = [import_module(f"ding_llm.{package}") for package in PUBLIC]
    owner = next((getattr(module, head) for module in modules if head in module.__all__), None)
    return reduce(lambda value, member: getattr(value, member, None), rest, owner)


def members(place):
    if place in CHOICES:
        return set(CHOICES[place])
    if inspect.ismodule(owner := found(place)):
        return set(owner.__all__)
    if owner is None:
        return set()
    arguments = inspect.signature(owner).parameters if callable(owner) else ()
    return {*dir(owner), *getattr(owner, "__annotations__", ()), *arguments}


def exists(span):
    if "=" in span:
        cfg = load_config(None, span.split())
        build_loss(cfg), build_advantage(cfg)
        return True
    owner, _, name = span.rpartition(".")
    if registry := {"algorithm.loss_args": POLICY_LOSS_FN, "algorithm.advantage_args": ADVANTAGE_FN}.get(owner):
        return any(name in inspect.signature(registry.get(entry)).parameters for entry in registry)
    return (
        any(f"{key}.".startswith(f"{span}.") for key in all_keys())
        or span in CHOICES["metrics.jsonl"]
        or span in [f"ding-llm {command}" for command in cli.COMMANDS]
        or found(span) is not None
        or name in members(owner)
    )


def test_our_names_exist():
    missing = []
    for there, here, _ in manual.table_rows(manual.read(PAGE)):
        if here.startswith("the same, in "):
            missing += set(manual.spans(there)).difference(*map(members, manual.spans(here)))
        elif here != "none":
            assert manual.spans(here), here
            missing += [span for span in manual.spans(here) if not exists(span)]
    assert missing == []


def test_the_page_has_the_table_that_error_messages_read():
    page = runpy.run_path(str(manual.ROOT / "docs/names_page.py"))["page"]()
    assert page == manual.read(PAGE), "Run: .venv/bin/python docs/names_page.py"
    assert "| `data.max_response_length` | `rollout.max_new_tokens` |" in page


@pytest.mark.parametrize(
    "span",
    ["nothing", "train.nothing", "Experience.nothing", "algorithm.loss_args.nothing", "algorithm.advantage_args.no"],
)
def test_a_wrong_name_is_noticed(span):
    assert not exists(span)


@cache
def source(package, path):
    """TRL's trainers take seconds to import, so they are read."""
    return files(package).joinpath(path).read_text(encoding="utf-8")


def fields(package, path):
    return set(re.findall(r"^    ([a-z]\w*): .* = field\(", source(package, path), re.MULTILINE))


def test_trls_names_exist_and_none_is_missing():
    trainers = [source("trl", f"trainer/{name}_trainer.py") for name in ("grpo", "sft", "dpo")]
    configs = [f"trainer/{name}_config.py" for name in ("base", "grpo", "sft", "dpo")]
    own = set().union(*(fields("trl", path) for path in configs))
    classes = {
        name
        for file in files("trl").rglob("*.py")
        for name in re.findall(r"^class ([A-Z]\w*Trainer)\b", file.read_text(encoding="utf-8"), re.MULTILINE)
    }
    comparisons = re.findall(r'loss_type (?:==|in|not in) (".*?"|[\[(].*?[\])])', "".join(trainers))
    losses = {name for comparison in comparisons for name in re.findall(r'"\w+"', comparison)}
    assert len(own) > 100 and len(classes) > 15 and len(losses) > 20

    spans = [span for row in manual.table_rows(manual.section(PAGE, "TRL")) for span in manual.spans(row[0])]
    listed = {part for span in spans for part in span.split("=")}
    assert (own | classes | losses) - listed == set()
    assert (own | fields("trl", "trainer/model_config.py")) - {key for row in TRL for key in row.theirs} == set()

    code = "".join([*trainers, *(source("trl", path) for path in [*configs, "__init__.py", "rewards/__init__.py"])])
    code = code.replace("{reward_func_name}", "{name}")
    strings = re.findall(r'"([\w/{}]+)"', code + source("transformers", "trainer.py"))
    arguments = re.findall(r"^        (\w+): ", "".join(trainers), re.MULTILINE)
    inherited = fields("transformers", "training_args.py") | fields("trl", "trainer/model_config.py")
    inherited |= fields("trl", "scripts/utils.py")
    assert listed - {*own, *classes, *inherited, *arguments, *strings, *(f'"{text}"' for text in strings)} == set()
