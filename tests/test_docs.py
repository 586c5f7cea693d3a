"""The docs' examples run, and their links and keys exist."""

import re
from pathlib import Path

import pytest
import tiny
import yaml

from ding_llm.config import load_config
from ding_llm.config.schema import Config, all_keys
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_readme_script_trains(model_dir):
    tiny.write_jsonl("problems.jsonl", tiny.rows())
    (code,) = blocks("README.md", "python")
    small = f'{model_dir()}", "rollout.max_new_tokens": 2, "out": "run'
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", small), {})
    assert len(tiny.read_jsonl("run/metrics.jsonl")) == 20


def test_other_examples_run(capsys):
    for page in ("docs/algorithms.md", "docs/buffers.md"):
        (code,) = blocks(page, "python")
        exec(code, {})
    assert capsys.readouterr().out == "1\n"
    assert [load_config(yaml.safe_load(each)).version for each in blocks("docs/buffers.md", "yaml")] == [1, 1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", text):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings),
        ]
    for key in re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_.]+)", text):
        assert key == "buffer.db" or any(f"{each}.".startswith(f"{key}.") for each in all_keys())


def test_every_algorithm_is_in_the_docs():
    text = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8")
    assert [name for name in (*PRESETS, *POLICY_LOSS_FN, *ADVANTAGE_FN) if f"`{name}`" not in text] == []
