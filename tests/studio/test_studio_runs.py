"""The studio's page of runs."""

import json
import re
import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import tiny
from streamlit.dataframe_util import convert_arrow_bytes_to_pandas_df
from streamlit.testing.v1 import AppTest

from ding_llm.display.bands import COLOURS
from ding_llm.studio.run_summary import results, trend

NASTY = "**x** <img src=x>"


def _page():
    from ding_llm.studio import runs_page

    runs_page.show(["runs"])


def _run(app=None):
    app = (app or AppTest.from_function(_page, default_timeout=120)).run()
    assert not app.exception
    return app


def _reply(step, group, text, reward, logprob=-1.0, **more):
    tokens = {"tokens": tiny.ids("1+ab"), "action_mask": [0, 0, 1, 1], "logprobs": [0, 0, logprob, -0.5]}
    said = {"prompt": "1+", "completion": text, "reward": reward, "finish_reason": "stop"}
    return {"step": step, "group": group} | said | tokens | more


def _write(name, **files):
    (folder := Path("runs", name)).mkdir(parents=True)
    for file, lines in files.items():
        tiny.write_jsonl(folder / f"{file}.jsonl", lines)
    return folder


def _html(app):
    return "".join(element.proto.body for element in app.get("html"))


def _replies(app):
    return [unescape(text) for text in re.findall(r'"d-score.*?<code>(.*?)</code>', _html(app))]


def _charts(app):
    found = app.get("vega_lite_chart")
    return {
        json.loads(x.proto.spec)["title"]["text"]: convert_arrow_bytes_to_pandas_df(x.proto.data.data) for x in found
    }


def test_a_trend_is_claimed_only_beyond_the_noise():
    rng = np.random.default_rng(0)
    assert 3 <= sum(trend(rng.normal(size=size).tolist())[2] != "no clear change" for size in [8, 40] * 100) <= 18
    climb = np.linspace(0, 1, 40) + rng.normal(0, 0.1, 40)
    assert (trend(climb.tolist())[2], trend((-climb).tolist())[2]) == ("rising", "falling")
    collapsed = np.r_[np.linspace(0, 1, 190), np.zeros(10)] + rng.normal(0, 0.05, 200)
    assert trend(collapsed.tolist()) == (pytest.approx(1, abs=0.1), pytest.approx(0, abs=0.1), "down from its peak")
    assert trend((-collapsed).tolist(), lower_is_better=True)[2] == "up from its low"
    assert trend([0.1] * 9)[2] == "no clear change"
    assert trend([0, 1]) == (0, 1, "too early to tell")


def test_no_verdict_rests_on_figures_that_cannot_bear_it():
    def cells(lines, config=None, evals=()):
        return results(config or {}, [{"step": index} | line for index, line in enumerate(lines)], evals)

    falling = [{"reward": None, "loss": 9 - index} for index in range(9)]  # As an offline run logs them.
    assert cells(falling)[0] == "loss 8.5 → 1.5, <b>falling</b>"
    assert cells([*falling, {"loss": None}])[0] == "loss 8.5 → 1.5, <b>missing now</b>; none in 1 step"
    assert cells([line | {"unscored": 8} for line in falling])[0] == "nothing to judge by"
    assert cells(falling, {"data": {"rollouts_path": "old"}})[0] == "on stored rollouts"
    evals = [{"train_iter": index, "loss": loss} for index, loss in enumerate([2, 1, None])]
    assert cells([], evals=evals) == ("", "loss 2 → none")


def test_curves_stand_side_by_side_and_follow_a_run_that_is_being_written():
    app = _run()
    assert "There is no run in" in _html(app)
    rewards = [0.0] * 5000
    rewards[1234] = 9.0
    _write("long", metrics=[{"step": index, "reward": reward} for index, reward in enumerate(rewards, 1)])
    _write("sft", metrics=[{"step": 1, "reward": None, "loss": 2.0}])
    lines = [{"step": index, "reward": index / 10 if index != 3 else None, NASTY: 1} for index in range(1, 10)]
    live = _write(NASTY, metrics=lines, evals=[{"train_iter": 0, "reward": 0.25}, {"train_iter": 9, "reward": 0.75}])
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "rew')
    charts = _charts(_run(app))
    reward = "reward (1 value missing)"
    assert list(charts) == [reward, "held-out reward", "loss"]
    curves = dict(list(charts[reward].groupby("run")))
    assert curves[NASTY]["step"].tolist() == [1, 2, 4, 5, 6, 7, 8, 9]
    assert curves[NASTY]["average"].iloc[-1] == pytest.approx(0.7)
    assert len(curves["long"]) < 700 and curves["long"]["value"].max() == 9
    assert "reward 0.15 → 0.85, <b>rising</b>; none in 1 step</td><td>reward 0.25 → 0.75" in _html(app)
    assert "damaged" not in _html(app)

    with (live / "metrics.jsonl").open("a") as file:
        file.write('ard": 1.0}\nnonsense\n')
    app.multiselect("curves").set_value([NASTY, "reward"])
    charts = _charts(_run(app))
    assert list(charts) == [NASTY, reward]
    assert charts[reward].groupby("run")["step"].max().to_dict() == {NASTY: 10, "long": 5000}
    assert "Left out 1 damaged line of metrics.jsonl" in _html(app)
    assert "**x** &lt;img src=x&gt;" in _html(app) and "<img" not in _html(app)
    read_as_markdown = [
        element.value for element in (*app.markdown, *app.caption, *app.subheader, *app.warning, *app.error)
    ]
    assert not any(NASTY in text for text in read_as_markdown)

    shutil.rmtree(live)
    assert _run(app).multiselect("runs").value == ["long", "sft"]


def test_rollouts_by_step_and_group_sorted_and_searched():
    first = [_reply(1, "a", "Early needle", 0)]
    third = [_reply(3, "a", "low", 0, -9.0), _reply(3, "a", "none", None), _reply(3, "b", NASTY + " needle", 1)]
    folder = _write("mine", rollouts=first + third)
    tiny.make_tokenizer().save_pretrained(folder / "model")
    app = _run()
    assert _replies(app) == ["low", "none", NASTY + " needle"]
    assert "<img" not in _html(app)
    for order, expected in (("Highest reward", NASTY + " needle"), ("Least likely", "low")):
        app.selectbox("order").set_value(order)
        assert _replies(_run(app))[0] == expected
    app.selectbox("group").set_value("a")
    app.toggle("table").set_value(True)
    assert _replies(_run(app)) == ["low", "none"]
    assert app.dataframe[0].value["token"].tolist() == ["'a'", "'b'"]
    app.checkbox("with_prompt").check()
    table = _run(app).dataframe[0].value
    assert (table["token"].tolist(), table["mask"].tolist()) == (["'1'", "'+'", "'a'", "'b'"], [0, 0, 1, 1])
    assert table["log-prob"].dropna().to_dict() == {2: -9.0, 3: -0.5}

    app.selectbox("group").set_value(None)
    app.number_input("step").set_value(2)
    assert _replies(_run(app)) == ["Early needle"]
    with (folder / "rollouts.jsonl").open("a") as file:
        file.write(
            "".join(json.dumps(_reply(4, group, f"new {group}", group)) + "\n" for group in range(6)) + '{"step": 5'
        )
    assert _replies(_run(app)) == ["Early needle"]  # A chosen step stays while the run goes on.
    app.checkbox("follow").check()
    assert _replies(_run(app)) == ["new 0", "new 1", "new 2", "new 3"]
    app.session_state["runs_view"]["page"] = ["2"]
    assert _replies(_run(app)) == ["new 4", "new 5"]
    assert app.caption[0].value == "All pages: 6 groups, 6 replies, mean reward 2.5"

    app.selectbox("group").set_value("5")
    with (folder / "rollouts.jsonl").open("a") as file:  # The run makes a step just as a group is chosen.
        file.write(json.dumps(_reply(5, "other", "newer", 0)).removeprefix('{"step": 5') + "\n")
    assert _replies(_run(app)) == ["new 5"] and not app.checkbox("follow").value

    app.text_input("search").set_value("NEEDLE")
    assert "Nothing matches" in _html(_run(app))
    app.checkbox("all_steps").check()
    assert _replies(_run(app)) == [NASTY + " <mark>needle</mark>", "Early <mark>needle</mark>"]


def test_episodes_stay_whole_and_evaluations_can_be_read():
    rows = [_reply(1, "a", "begun", 1, continued=True, episode=0), _reply(1, "a", "ended", 1, episode=0)]
    held_out = {"train_iter": 0} | _reply(None, "h", "held out", 1)
    _write("mine", rollouts=rows, evals=[{"train_iter": 0, "reward": 1}], eval_rollouts=[held_out])
    app = _run()
    app.text_input("search").set_value("begun")
    app.toggle("table").set_value(True)
    assert (_replies(_run(app)), len(app.dataframe)) == (["ended"], 2)
    assert "tokens are shown by their ids" in _html(app)
    app.text_input("search").set_value("")
    app.selectbox("source").set_value("Evaluation")
    assert _replies(_run(app)) == ["held out"]


def test_images_are_shown_and_their_tokens_folded():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/images", "runs/mine")
    app = _run()
    app.toggle("table").set_value(True)
    _run(app).checkbox("with_prompt").check()
    assert _html(_run(app)).count('src="data:image/jpeg') == 8
    assert list(app.dataframe[0].value["token"])[1::2] == ["[image, 4 tokens]"] * 2


def test_the_runs_of_earlier_releases_open():
    app = _run()
    app.text_input("folder").set_value(str(Path(__file__).parents[1] / "fixtures"))
    assert {"fixtures/v1/run", "fixtures/v2/loop/replay"} <= set(_run(app).multiselect("runs").options)
    app.multiselect("runs").set_value(["fixtures/v2/loop/replay", "fixtures/v1/run"])
    _run(app).selectbox("run").set_value("fixtures/v1/run")
    assert len(_replies(_run(app))) == 4
    assert set(_charts(app)["reward"]["run"]) == {"fixtures/v1/run", "fixtures/v2/loop/replay"}
    assert "Whether they were trained on is not recorded" in _html(app) and "d-action d-trained" not in _html(app)
    assert _html(app).count("last wrote") == 2  # Neither says how it ended.
    _write("elsewhere", metrics=[{"step": 1}])
    assert [Path(label).name for label in _run(app).multiselect("runs").value] == ["replay", "run"]


def test_a_run_that_joins_brings_the_curve_that_it_is_judged_by():
    _write("grpo", metrics=[{"step": 1, "reward": 0.5, "loss": 0.0, "kl": 0.1}])
    app = _run()
    app.multiselect("curves").set_value(["kl"])
    _write("sft", metrics=[{"step": 1, "reward": None, "loss": 2.0}])
    _run(app).multiselect("runs").select("sft")
    assert list(_charts(_run(app))) == ["kl", "loss"]
    app.multiselect("curves").unselect("loss")
    assert list(_charts(_run(app))) == ["kl"]


def test_a_sweep_is_shown_whole_and_a_damaged_url_does_no_harm():
    names = [f"sweep/train.lr={lr},seed={seed}" for lr in (0, 1) for seed in (0, 1)]
    for name in names:
        _write(name, metrics=[{"step": 1, "reward": 0.5}], rollouts=[_reply(1, "a", "text", 1)])
    app = AppTest.from_function(_page, default_timeout=120)
    for name in ("step", "page", "window", "order", "run", "group", "colours", "curves", "table", "reply", "source"):
        app.query_params[name] = ["-1:²", NASTY]
    assert not app.run().exception
    assert app.multiselect("runs").value == names
    assert _replies(app) == ["text"] and "<img" not in _html(app)


def test_the_seeds_of_a_setting_share_a_colour_where_settings_are_compared():
    for name, (lr, seed) in {"a0": (1, 0), "a1": (1, 1), "a1-again": (1, 1), "b0": (2, 0), "b1": (2, 1)}.items():
        (_write(name, metrics=[{"step": 1}]) / "config.yaml").write_text(f"seed: {seed}\ntrain: {{lr: {lr}}}")

    def colours(*names):
        app = AppTest.from_function(_page, default_timeout=120)
        app.query_params["runs"] = list(names)
        return [COLOURS.index(colour) for colour in re.findall(r'color:(#\w+)">●', _html(app.run()))]

    assert colours("a0", "a1", "b0", "b1", "a1-again") == [0, 0, 1, 1, 2]
    assert colours("a0", "a1") == [0, 1]
