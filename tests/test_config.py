from pathlib import Path

import pytest
from easydict import EasyDict

from ding_llm import InputError
from ding_llm.config import load_config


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
