"""How a sweep reads its values, and names its folders."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_llm.config import load_config
from ding_llm.errors import InputError
from ding_llm.sweep.record import Record
from ding_llm.sweep.values import as_grid, combinations, parse_grid


def values(word):
    """What the runs' configs hold."""
    ((key, given),) = as_grid(parse_grid([word])).items()
    return [load_config(None, [{key: value}]).value_of(key) for value in given]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("train.lr=1e-5,0", [1e-5, 0]),
        ("lora.rank=null,8", [None, 8]),
        ("data.path=007,a.jsonl", ["007", "a.jsonl"]),
        ("data.split=train[:10],[:20]", ["train[:10]", "[:20]"]),
        ("eval.split=[-100:]", ["[-100:]"]),
        ("train.betas=[0.9,0.95]", [(0.9, 0.95)]),
        ("train.betas=[0.9, 0.95],[0.8,0.9]", [(0.9, 0.95), (0.8, 0.9)]),
        ("lora.target_modules=[q_proj,v_proj],[o_proj],null", [["q_proj", "v_proj"], ["o_proj"], None]),
        ('rollout.stop=["],", "\\n"],[]', [["],", "\n"], []]),
        ("rollout.stop=</answer>", [["</answer>"]]),
        ("data.system_prompt=Don't think: answer.", ["Don't think: answer."]),
        ('data.system_prompt="Be brief, and kind."', ["Be brief, and kind."]),
        ("""data.system_prompt="Don't, ever",'a',null""", ["Don't, ever", "a", None]),
        ("algorithm.loss_args={a: 1, b: [2,3]},{}", [{"a": 1, "b": [2, 3]}, {}]),
        ("reward=numeric,mine.py:f", ["numeric", "mine.py:f"]),
    ],
)
def test_commas_separate_values_outside_brackets_and_quotes(word, expected):
    assert values(word) == expected


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.betas=0.9,0.95", "put each in brackets"),
        ("lora.target_modules=q_proj,v_proj", "put each in brackets"),
        ("rollout.stop=a,b", "put each in brackets"),
        ("data.tasksets.0.tools=a.py:f,b.py:g", "put each in brackets"),
        ("rollout.stop=,", "not clear"),
        ("data.system_prompt=Be brief, and kind.", "not clear"),
        ("data.system_prompt=Hello,world", "not clear"),
        ('data.system_prompt="Yes" or "no", only', "not clear"),
        ("reward.0.args.rubric=Rate this, please", "not clear"),
        ("algorithm.loss_args={a: 1,b: 2", "not clear"),
        ("seed=0,1,", "not clear"),
        ("seed", "is not key=value"),
        ("buffer.path=postgresql://me:sword,fish@localhost/db", "holds a secret"),
        ("env_args.api_key=sword,fish", "holds a secret"),
    ],
)
def test_what_could_be_misread_is_refused(word, message):
    with pytest.raises(InputError, match=message) as error:
        values(word)
    assert "sword" not in str(error.value)


@given(st.lists(st.text("ab ,'\"[]{}\\#:\n"), min_size=1, max_size=3))
def test_any_text_can_be_quoted(texts):
    assert values("data.system_prompt=" + ",".join(map(json.dumps, texts))) == texts


def test_each_variant_is_combined_with_the_grid():
    grid = as_grid({"seed": range(2), "train.steps": 3})
    variants = [as_grid({"algorithm.loss_args": [{"a": 1}, {}]}), as_grid({"train.lr": 0, "seed": 7})]
    assert combinations(grid, variants) == [
        {"seed": 0, "algorithm.loss_args.a": 1},
        {"seed": 0},
        {"seed": 1, "algorithm.loss_args.a": 1},
        {"seed": 1},
        {"seed": 7, "train.lr": 0},
    ]
    with pytest.raises(InputError, match="1000000 runs"):
        combinations(as_grid({"seed": range(1000), "train.steps": range(1000)}), [])


@given(st.lists(st.text() | st.sampled_from(["../x", "a/b", "a b", "A-B", "x" * 999]), max_size=4), st.text())
def test_folder_names_are_safe_and_distinct(texts, key):
    record = Record({})
    for text in texts:
        name = record.new_name({f"env_args.{key}": text, "seed": 3})
        assert re.fullmatch(r"env_args[\w.=+-]*_seed=3(_\d)?", name, re.ASCII) and len(name) < 160
        record.runs[name] = {}
    assert len({name.lower() for name in record.runs}) == len(texts)
