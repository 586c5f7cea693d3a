import json
import shutil
from pathlib import Path

import pytest
import yaml
from easydict import EasyDict
from hypothesis import given, settings
from hypothesis import strategies as st

from ding_llm import InputError
from ding_llm._core.yaml_text import as_yaml, read_yaml
from ding_llm.config import load_config
from ding_llm.config.applicability import RunFacts
from ding_llm.config.changes import checked_changes
from ding_llm.config.checks import enforce, training_findings
from ding_llm.runs import Run


def from_yaml(text, *overrides):
    Path("c.yaml").write_text(text)
    return load_config("c.yaml", overrides)


def test_every_source_gives_the_same_config():
    tree = {"out": "o", "train": {"lr": 1e-5, "steps": 3}, "algorithm": {"loss_args": {"clip_range": 3e-4}}}
    expected = load_config(tree)
    assert expected.train.lr == 1e-5 and load_config(expected) is expected
    assert load_config(EasyDict(tree)) == expected
    assert (
        load_config({"out": Path("o"), "train.lr": 1e-5, "train.steps": 3, "algorithm": tree["algorithm"]}) == expected
    )
    assert (
        from_yaml("out: o\ntrain: {lr: 1e-5, steps: 9}\nalgorithm.loss_args.clip_range: 3e-4", "train.steps=3")
        == expected
    )
    assert (
        load_config(None, ["out=o", "train.lr=1e-5", "train.steps=3", "algorithm.loss_args.clip_range=3e-4"])
        == expected
    )


def test_override_text_stays_as_typed():
    cfg = load_config({"train.steps": 1}, ["out=007", "data.system_prompt=a: b = #c", "train.steps=null", "seed=010"])
    assert (cfg.out, cfg.data.system_prompt, cfg.train.steps, cfg.seed) == ("007", "a: b = #c", None, 10)
    assert load_config(cfg, ["train.betas=[0.5, 0.6]", "data.shuffle=false"]).out == "007"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "Unknown config key 'train.step'. Did you mean 'train.steps'?"),
        ("trian.lr=1", "Did you mean 'train.lr'?"),
        ("lr=1", "Did you mean 'train.lr'?"),
        ("train.temperature=1", "Did you mean 'rollout.temperature'?"),
        ("model=gpt2", "model is a section, not a value. Set one of its keys, such as model.path."),
        ("train.steps=0", "train.steps=0: Input should be greater than or equal to 1."),
        ("train.steps=true", "Input should be a number"),
        ("train.lr=.nan", "finite"),
        ("rollout.temperature=0", "greater than 0"),
        ("train.schedule=cos", "'constant', 'linear' or 'cosine'"),
        ("steps", "not key=value"),
    ],
)
def test_bad_setting_names_the_key_and_the_fix(override, message):
    with pytest.raises(InputError) as error:
        load_config(None, [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\ntrain:\n  steps: 2", "line 3.*'train' is given twice"),
        ("seed: 1\n\ttrain: [", "line 2: not valid YAML"),
        ("- 1", "key: value"),
        ("train:\n  lr:\xa01", "no-break space"),
        ("env_args: {key: ${env:KEY}}", "in quotes"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_bad_yaml(text, message):
    with pytest.raises(InputError, match=message):
        from_yaml(text)


def test_assignment_is_checked_too():
    with pytest.raises(ValueError, match="stpes"):
        load_config().train.stpes = 3


def test_overrides_keep_what_was_assigned_since():
    cfg = load_config()
    cfg.train.lr, cfg.algorithm.loss_args["clip_range"] = 0.5, 0.1
    changed = load_config(cfg, ["seed=1"])
    assert (changed.train.lr, changed.algorithm.loss_args, changed.out) == (0.5, {"clip_range": 0.1}, cfg.out)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, text) for text in ("no", "on", "y", "NO", "12:30", "2024-01-31", "=", "1.2.3")],
        *[("0100", 100), ("089", 89), ("0o17", 15), ("1e-5", 1e-5), ("-.5", -0.5), ("true", True), ("'007'", "007")],
        ("[no, 0100, 1:30]", ["no", 100, "1:30"]),
    ],
)
def test_files_and_overrides_are_yaml_1_2(text, value):
    for cfg in (from_yaml(f"env_args:\n  x: {text}"), load_config(None, [f"env_args.x={text}"])):
        assert cfg.env_args["x"] == value and type(cfg.env_args["x"]) is type(value)


@pytest.mark.parametrize("text", ["####", "Room #4", "&more", "!go", "> 5", "{a} + {b}", "---"])
def test_an_override_has_no_comments_or_anchors(text):
    assert load_config(None, [f"env_args.x={text}"]).env_args == {"x": text}


@pytest.mark.parametrize("name", ["c.json", "c.yaml"])
def test_json_is_read_as_json(name):
    tree = {"train": {"lr": 1e-5}, "data": {"system_prompt": "😀 a/b\x7f"}, "out": "o"}
    Path(name).write_text(json.dumps(tree, indent="\t").replace("/", "\\/"))
    assert load_config(name) == load_config(tree)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"seed": 1,\n"seed": 2}', "'seed' is given twice"), ('{\n"seed": 1 2}', "line 2: not valid")],
)
def test_bad_json(text, message):
    Path("c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config("c.json")


_NEAR_NUMBERS = st.text("0189abefoxEnNyY_.:+-=~<", max_size=6)


@settings(max_examples=300)
@given(st.lists(_NEAR_NUMBERS | st.text(max_size=8) | st.integers() | st.floats(allow_nan=False), max_size=8))
def test_what_is_written_reads_the_same_in_both_versions_of_yaml(values):
    text = as_yaml({"x": values})
    assert read_yaml(text) == yaml.safe_load(text) == {"x": values}


def test_a_run_of_the_first_release_keeps_its_yaml_1_1():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/loop/replay", "run")
    tree = yaml.safe_load(Path("run/config.yaml").read_text())
    tree["env_args"] = {"zip": "089", "code": "0o17", "id": "1e5", "answer": "no", "time": "12:30", "small": 1e-7}
    Path("run/config.yaml").write_text(yaml.safe_dump(tree))
    assert load_config("run/config.yaml").env_args == Run("run").config["env_args"] == tree["env_args"]


def test_a_number_in_a_key_picks_an_entry():
    tree = {"reward": [{"name": "a"}, {"name": "b", "args": {"x": 1}}]}
    assert load_config(tree, ["reward.1.args.y=2"]).reward[1].args == {"x": 1, "y": 2}
    assert tree["reward"][1]["args"] == {"x": 1}
    with pytest.raises(InputError, match="reward has no entry 2"):
        load_config(tree, ["reward.2.weight=2"])


def test_replace_gives_a_changed_copy_and_leaves_the_original(monkeypatch):
    monkeypatch.setenv("PROMPT", "Be brief.")
    cfg = load_config({"data.system_prompt": "${env:PROMPT}", "train.lr": 0.1})
    before = cfg.model_copy(deep=True)
    changed = cfg.replace({"train.steps": 5, "buffer.replay.enable": True, "seed": 3})
    assert cfg == before
    assert changed.references == cfg.references != {}
    assert changed.model_dump(exclude_unset=True) == {
        "data": {"system_prompt": "Be brief."},
        "train": {"lr": 0.1, "steps": 5},
        "buffer": {"replay": {"enable": True}},
        "seed": 3,
    }
    assert changed.data is not cfg.data
    for bad in ({"train.steps": 0}, {"train.stepz": 1}):
        with pytest.raises(ValueError, match=r"step"):
            cfg.replace(bad)


def test_sampling_values_that_change_nothing_are_the_defaults():
    neutral = "top_p=1 top_p=null top_k=0 top_k=-1 min_p=0 min_p=null stop=[] stop=null thinking_tokens=-1"
    for setting in [*neutral.split(), "repetition_penalty=1.0", "presence_penalty=0", "do_sample=true"]:
        assert load_config(None, [f"rollout.{setting}"]).rollout == load_config().rollout, setting
    evaluation = load_config(None, ["eval.top_k=-1", "eval.top_p=null", "eval.repetition_penalty=1"]).eval
    assert (evaluation.top_k, evaluation.top_p) == (0, None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout.top_p=0", "greater than 0"),
        ("rollout.top_p=90", "less than or equal to 1"),
        ("rollout.top_k=-2", "rollout.top_k=-2"),
        ("rollout.min_p=false", "should be a number"),
        ("rollout.stop=['']", "rollout.stop.0"),
        ("rollout.repetition_penalty=1.1", "refused at any value but 1"),
        ("top_k=20", "Did you mean 'rollout.top_k'"),
    ],
)
def test_a_wrong_sampling_value_is_named(setting, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [setting])


def test_stop_strings_stay_as_typed():
    assert load_config(None, ["rollout.stop=Q: a, b #c"]).rollout.stop == ["Q: a, b #c"]
    assert load_config(None, [r'rollout.stop=["\n\n", " ,"]']).rollout.stop == ["\n\n", " ,"]
    assert load_config({"rollout.stop": "[END]"}).rollout.stop == ["[END]"]


@pytest.mark.parametrize(
    "change",
    [
        {"rollout.top_p": 0.9},
        {"rollout.stop": ["\n"]},
        {"rollout.thinking_tokens": 0},
        {"eval.seed": 1},
        {"data.image_key": "photo"},
        {"data.image_processor_kwargs": {"size": 64}},
        {"data.chat_template_kwargs": {"enable_thinking": False}},
        {"model.train_vision": True},
    ],
)
def test_resuming_refuses_other_sampling_images_or_templates(change):
    cfg = load_config()
    with pytest.raises(InputError, match=f"allow_changes=.{min(change)}"):
        checked_changes(cfg.model_dump(mode="json"), cfg.replace(change).model_dump(mode="json"))


def test_a_vision_tower_trains_on_one_learner_only():
    cfg = load_config({"model.train_vision": True, "distributed.learners": 2})
    with pytest.raises(InputError, match="train_vision needs one learner"):
        enforce(training_findings(cfg, RunFacts("examples")))


@pytest.mark.parametrize(("budget", "warns"), [(100, False), (256, True)])
def test_a_thinking_budget_that_no_reply_reaches_is_reported(budget, warns):
    cfg = load_config({"rollout.thinking_tokens": budget, "rollout.max_new_tokens": 256})
    assert any("thinking_tokens" in finding.text for finding in training_findings(cfg, RunFacts("problems"))) == warns


def test_a_run_resumes_although_its_sets_lack_the_keys_that_came_later():
    released = (
        "env env_args tools workflow workflow_args path seeds name split subset prompt_key answer_key system_prompt "
        "reward selector feature_keys selector_args"
    )
    sets = [{"path": "a.jsonl"}]
    now = load_config({"data.tasksets": sets, "eval.sets": sets, "workflows": {"own": {"env": "e"}}})
    before = now.model_dump(mode="json")
    for entry in (*before["data"]["tasksets"], *before["eval"]["sets"], *before["workflows"].values()):
        for key in entry.keys() - set(released.split()):
            del entry[key]
    assert checked_changes(before, now.model_dump(mode="json")) == {}
