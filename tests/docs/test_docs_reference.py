"""The pages for look-up agree with the code: config keys, models, algorithms, middleware and metrics."""

import re
import runpy

import manual
import pytest
import tiny

from ding_llm import middleware, recipes
from ding_llm.model.families import SHARING_TYPES, WRAPPED_SHARING_TYPES
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS
from ding_llm.rewards import REWARD_FN

# What these tiny runs lack: a fault, a second process, or a pipeline outside a loop.
NOT_WRITTEN = {
    "memory_retries",
    "held_out_rows",
    *manual.expanded("buffer/{redelivered_groups,torn_writes}"),
    *manual.expanded("collectors/{wait_time,weight_sync_time,restarts,stale_samples}"),
    *manual.expanded("time/{dj_process_experience,experience_pipeline/write,experience_pipeline/total}"),
    "experience_pipeline/unscored_count",
}
LOGGED = ("reward=own.py:reward",)
EPISODES = ("env=playing:Countdown", "env_args={turns: 2, counts: true}", "data.path=null")
# Every preset runs. These add what it needs, and the other features that log are spread over them.
RUNS = {
    "grpo": (
        "reward=[own.py:reward, length]",
        "eval.sets=[{name: mine, path: rows.jsonl}]",
        "eval.samples_per_prompt=2",
        "algorithm.loss_args.enable_sequence_masking=true",
        "algorithm.kl_coef=0.1",
        "algorithm.entropy_coef=0.1",
    ),
    "dapo": (
        *LOGGED,
        "algorithm.overlong_buffer_tokens=1",
        "data.path=null",
        "data.tasksets=[{name: mine, path: rows.jsonl}, {path: rows.jsonl}]",
    ),
    "cispo": (
        *LOGGED,
        "algorithm.importance_correction=true",
        "buffer.operators=[{name: reward_shaping_mapper}, {name: own.py:operator}]",
    ),
    "gspo": (
        *LOGGED,
        "train.steps=3",
        "train.batches_per_step=2",
        "buffer={capacity_groups: 1, max_staleness: 0, replay: {enable: true}}",
    ),
    "sapo": (
        *LOGGED,
        "train.batches_per_step=3",
        "buffer.replay={enable: true, priority_fn: decay_limit_randomization, priority_fn_args: {use_count_limit: 2}}",
    ),
    "topr": ("reward=own.py:fails_once",),
    "opmd": (*LOGGED, "tools=own.py:tool"),
    "reinforceplusplus": (*LOGGED, "agent=own.py:agent"),
    "mix": (*LOGGED, "data.expert_path=rows.jsonl"),
    "mix_chord": (*LOGGED, "data.expert_path=rows.jsonl"),
    "multi_step_grpo": (*EPISODES, "algorithm.loss=importance_sampling"),
    "gigpo": EPISODES,
    "ppo": (*LOGGED, "algorithm.kl_penalty_coef=0.1", "model.path={mixture}"),
    "rloo": (*LOGGED, "model.path={thinker}", "rollout.thinking_tokens=0", "rollout.max_new_tokens=16"),
    "on_policy_distill": ("algorithm.teacher_path={model}",),
    "jsd": ("algorithm.teacher_hint=answer",),
    "sft": ("algorithm.loss=sft_is",),
    "cpt": ("algorithm.loss=sft_phi",),
    "dpo": ("data.path=pairs.jsonl", "eval.path=pairs.jsonl"),
}
OWN_CODE = '''
def agent(run):
    import calling

    calling.say(calling.openai_client(run), calling.user("a"))


def reward(completions, log_metric):
    log_metric("mine", 1)
    return [index % 3 / 2 for index in range(len(completions))]

def fails_once(completions, prompts):
    return [1 / (not prompt.startswith("0")) for prompt in prompts]

def operator(experiences):
    return experiences, {"mine": 1}

def tool(number: int):
    """Does nothing."""
'''


def test_the_config_page_is_current():
    page = runpy.run_path(str(manual.ROOT / "docs/config_page.py"))["page"]()
    assert page == manual.read("docs/reference/config.md"), "Run: .venv/bin/python docs/config_page.py"
    for row in (
        "| `train.lr` | number ≥ 0 | `5e-06` |",
        "| `algorithm.expert_data_ratio` | number > 0, < 1 | `0.5` |",
        "| `rollout.engine` | `auto`, `torch`, `vllm` | `auto` |",
        "| `data.pipeline.num_process` | integer ≥ 1 | `4` |",
        "| `reward` | text or list |  |",
        "| `name` | text | required |",
    ):
        assert row in page


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/losses", [*POLICY_LOSS_FN, *ADVANTAGE_FN]),
        ("rewards", REWARD_FN),
        ("reference/middleware", middleware.__all__),
    ],
    ids=["losses and advantages", "rewards", "middleware"],
)
def test_every_built_in_is_listed(page, names):
    text = manual.read(f"docs/{page}.md")
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_the_table_of_presets_is_complete():
    rows = manual.table_rows(manual.section("docs/reference/losses.md", "Presets"))
    assert {name for row in rows for name in manual.spans(row[0])} == set(PRESETS)


def test_the_table_of_model_types_is_complete():
    rows = manual.table_rows(manual.section("docs/models.md", "The fast path"))
    assert {name for row in rows for name in manual.spans(row[1])} == SHARING_TYPES | WRAPPED_SHARING_TYPES


def test_metrics_are_those_that_runs_write(make_cfg, model_dir, text_model, tmp_path):
    tiny.write_jsonl("rows.jsonl", tiny.rows(2))
    tiny.write_jsonl("pairs.jsonl", [{"prompt": "1+1=?", "chosen": "2", "rejected": "3"}])
    (tmp_path / "own.py").write_text(OWN_CODE)
    models = {"{model}": model_dir(), "{mixture}": model_dir("mixtral"), "{thinker}": text_model("qwen3_5_think")}
    written = set()
    for name in PRESETS:
        own = [re.sub(r"\{\w+\}", lambda found: models[found[0]], setting) for setting in RUNS.get(name, LOGGED)]
        sizes = "train.steps=1", "rollout.max_new_tokens=2", "rollout.samples_per_prompt=2"
        recipes.train(make_cfg("data.path=rows.jsonl", *sizes, f"algorithm.name={name}", f"out={name}", *own))
        for file in [*(tmp_path / name).glob("metrics.jsonl"), *(tmp_path / name).glob("evals.jsonl")]:
            written |= {key.removeprefix("mine/") for line in tiny.read_jsonl(file) for key in line}
    # Only the names that this test chose may stand for a placeholder.
    placeholders = {"<name>": r"(mine|reward|length|rows|\d_\w+)", "<k>": r"\d+"}
    patterns = {
        name: re.sub("|".join(placeholders), lambda found: placeholders[found[0]], re.escape(name))
        for name in manual.documented_metrics()
    }
    undocumented = {key for key in written if not any(re.fullmatch(pattern, key) for pattern in patterns.values())}
    unwritten = {name for name, pattern in patterns.items() if not any(re.fullmatch(pattern, key) for key in written)}
    assert undocumented == set()
    assert unwritten == NOT_WRITTEN
