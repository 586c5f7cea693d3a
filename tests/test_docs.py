"""The docs' examples run, and their links and keys exist."""

import re
from pathlib import Path

import agents
import pytest
import tiny
import yaml

from ding_llm.config import load_config
from ding_llm.config.schema import Config, all_keys
from ding_llm.data import Problem
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS
from ding_llm.rewards import Scorer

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


def test_configs_for_gpus_are_valid():
    configs = [load_config(yaml.safe_load(each)) for each in blocks("docs/distributed.md", "yaml")]
    gpus = [
        (roles.collectors + roles.evaluator) * each.vllm.tensor_parallel_size + roles.learners
        for each in configs
        if (roles := each.distributed)
    ]
    assert gpus == [1, 8, 24]


def test_examples_of_agents_and_rewards_run(scripted):
    names = {}
    for code in blocks("docs/agents.md", "python") + blocks("docs/rewards.md", "python"):
        exec(code, names)
    assert (
        agents.play(scripted(lambda prompt: re.findall(r"Say (\d)", prompt)[-1]), 1, env=names["Echo"])[0].reward == 3
    )
    policy = scripted(["3", "\\boxed{4}"])
    rows = agents.play(policy, [Problem("Q", "4", {"answer": "4"})], workflow=names["draft_and_check"])
    Scorer(policy.cfg, [names["contains_answer"], names["compute_score"]]).score(rows)
    assert rows[0].reward == 3
    configs = [
        load_config(yaml.safe_load(blocks(f"docs/{page}.md", "yaml")[0]))
        for page in ("rewards", "agents", "evaluation")
    ]
    Scorer(load_config(configs[0], ["reward_workers=0"])).score(rows)
    assert rows[0].reward == pytest.approx(2.2)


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
        assert key in ("buffer.db", "tools.py") or any(f"{each}.".startswith(f"{key}.") for each in all_keys())


def test_every_algorithm_is_in_the_docs():
    text = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8")
    assert [name for name in (*PRESETS, *POLICY_LOSS_FN, *ADVANTAGE_FN) if f"`{name}`" not in text] == []
