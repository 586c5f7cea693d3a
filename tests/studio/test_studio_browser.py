"""The studio as a user meets it: the real command, in a real browser."""

import json
import re
import shutil
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import playing
import pytest
import tiny
import yaml
from browsing import Form, chromium_window, served
from playwright.sync_api import expect

from ding_llm import middleware as mw
from ding_llm.cli import main
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.runs.status import StatusWriter

pytestmark = pytest.mark.browser

ASYNC_RUN = Path(__file__).parents[1] / "fixtures/v2/async_run"
"""The logs of 6 steps of DAPO with `distributed.collectors=1 distributed.max_staleness=1`."""

_START = "model.path: some-model\ndata.path: some-rows.jsonl\n"


@pytest.fixture(scope="module")
def window():
    with chromium_window() as window:
        yield window


@pytest.fixture(scope="module")
def studio(window, tmp_path_factory):
    """One server for all tests. A page is still open when it ends."""
    folder = tmp_path_factory.mktemp("studio")
    (folder / "some-model").mkdir()
    for name in ("some-model/config.json", "some-rows.jsonl", "held.jsonl", "pairs.jsonl"):
        (folder / name).touch()
    (folder / "my.py").write_text("open('ran', 'w')")
    (folder / "start.yaml").write_text(_START)
    with served(folder, "start.yaml") as studio:
        yield studio
        assert window.pages
    assert not (folder / "ran").exists()


@pytest.fixture(scope="module")
def tab(window):
    return window.new_page()


@pytest.fixture
def page(tab, studio, monkeypatch):
    """The tab, with the studio's folder as the working directory and no runs in it."""
    monkeypatch.chdir(studio.folder)
    shutil.rmtree("runs", ignore_errors=True)
    Path("start.yaml").write_text(_START)
    errors = []

    def note(error):
        errors.append(error)

    tab.on("pageerror", note)
    yield tab
    tab.remove_listener("pageerror", note)
    expect(tab.get_by_test_id("stException")).to_have_count(0)
    assert errors == []


@pytest.fixture
def form(page, studio):
    """The form on the first config. Where the last test left it open, loading that file is quicker than a new page."""
    form = Form(page)
    if page.locator(".f-form").count():
        page.get_by_role("searchbox", name="Find a setting").clear()
        form.load("start.yaml")
    else:
        page.goto(studio.url())
    expect(form.result).to_contain_text("Loaded start.yaml")
    expect(form.field("model.path")).to_have_value("some-model")
    return form


def _model_that_says(words):
    """Its letters are replaced by `words`, so a random reply is full of them."""
    folder = Path(tiny.save_model("model"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for letter, word in zip("abcdefgh", words, strict=False):
        vocabulary[word] = vocabulary.pop(letter)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def _socket_status(port, **headers):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", "/_stcore/stream", headers=upgrade | {"Sec-WebSocket-Key": "A" * 22 + "=="} | headers)
    with connection.getresponse() as response:
        connection.close()
        return response.status


def test_from_the_form_to_a_reply_shown_as_text(page, studio):
    _, port, studio_token = studio
    home = f"http://127.0.0.1:{port}"
    words = ["<script>window.ran=1</script>", "**bold**", f"![i]({home}/leak.png)", f'<img src="{home}/leak.png">']
    name = "**mine** <b>$x$"
    tiny.write_jsonl("problems.jsonl", tiny.rows())
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("websocket", lambda connection: asked.append(connection.url.replace("ws:", "http:")))

    Path("start.yaml").write_text("{}")
    page.goto(f"{home}/?token={studio_token}")
    expect(page.get_by_text("Set model.path to")).to_be_visible()
    expect(page.get_by_text("Deploy")).to_have_count(0)
    fields = {"model.path": _model_that_says(words), "data.path": "problems.jsonl", "train.steps": "2"}
    page.get_by_role("textbox", name="Save as").fill("config.yaml")
    save = page.get_by_role("button", name="Save", exact=True)
    place = save.bounding_box()
    for key, value in (fields | {"out": f"runs/{name}"}).items():
        field = page.get_by_role("textbox", name=re.compile(rf"`{key}`"))
        field.fill(value)
        field.press("Enter")
        expect(page.get_by_test_id("stCode")).to_contain_text(f"{key.rpartition('.')[2]}: {value}")
    assert save.bounding_box() == pytest.approx(place, abs=3)  # If it moved while pressed, the click would be lost.
    page.get_by_role("textbox", name=re.compile("`rollout.max_new_tokens`")).fill("12")  # With no Enter.
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.suggested_filename == "config.yaml"
    assert "max_new_tokens: 12" in (downloaded := download.value.path().read_text())
    page.get_by_role("textbox", name=re.compile("`train.lr`")).fill("1e-5")
    save.click()
    expect(page.get_by_text("ding-llm train config.yaml")).to_be_visible()
    assert Path("config.yaml").read_text() == downloaded.replace("steps: 2\n", "steps: 2\n  lr: 1.0e-05\n")

    page.get_by_role("link", name="Runs").click()
    expect(page.get_by_text("There is no run in")).to_be_visible()
    assert main(["train", "config.yaml"]) == 0
    expect(page.locator(".summary td").nth(2)).to_have_text("2 of 2")  # With no click and no reload.
    expect(page.locator(".summary td").first).to_contain_text(name)
    expect(page.get_by_test_id("stVegaLiteChart").locator("svg, canvas").first).to_be_visible()
    page.get_by_text("Show tokens").click()
    for word in words:
        expect(page.locator(".d-row .d-body").filter(has_text=word).first).to_be_visible()
    token = page.locator(".d-action").filter(has_text=words[0]).first
    expect(token).to_be_visible()
    assert re.search(r"mask 1, log-prob -\d", token.get_attribute("title"))
    assert page.evaluate("window.ran") is None
    expect(page.get_by_test_id("stMain").locator("script, img, strong")).to_have_count(0)
    assert asked
    assert [url for url in asked if not url.removeprefix("blob:").startswith(f"{home}/") or "leak" in url] == []

    cookie = f"ding-llm-studio-{port}={studio_token}"
    page.reload()
    expect(page.locator(".summary td").first).to_contain_text(name)
    assert _socket_status(port, Origin=home) == _socket_status(port, Origin=home, Cookie=cookie[:-1]) == 403
    assert _socket_status(port, Origin=home, Cookie=cookie) == 101
    assert _socket_status(port, Cookie=cookie, Origin="http://other.invalid") == 403
    assert _socket_status(port, Cookie=cookie, Origin="http://other.invalid", Host="other.invalid") == 403


def _settled(page):
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def _open_runs(page, studio):
    page.goto(studio.url("runs"))
    expect(page.locator(".d-card").first).to_be_visible()
    _settled(page)


def _field(page, name):
    return page.locator(f".st-key-{name} input")


def _pick(page, name, option):
    _field(page, name).click()
    page.keyboard.type(option)
    page.get_by_role("option", name=option, exact=True).click()
    _field(page, name).blur()


def _enter(page, name, text):
    _field(page, name).fill(text)
    _field(page, name).press("Enter")


def _line_of(page, run):
    return page.locator(".summary tr").filter(has=page.get_by_text(run, exact=True))


def _colours(page):
    dots = page.locator(".summary td:first-child")
    return dict(
        dots.evaluate_all("cells => cells.map(cell => [cell.lastChild.innerText, cell.firstChild.style.color])")
    )


def _copy_async_run(name, lr=0.01, seed=0):
    folder = shutil.copytree(ASYNC_RUN, Path("runs", name))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["train"]["lr"], config["seed"] = lr, seed
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def _train_live(model, after_each_step):
    cfg = mw.ding_init(tiny.config(model, "out=runs/live"))

    def watch(ctx):
        yield
        after_each_step()

    tiny.run_loop(cfg, LLMPolicy(cfg), steps=6, extra=[watch, mw.jsonl_logger()])


def _replay_async_run(model, after_each_step):
    folder = Path("runs/live")
    shutil.copytree(ASYNC_RUN, folder, ignore=shutil.ignore_patterns("*.jsonl", "status.json"))
    status = StatusWriter(folder)
    status.running(6)
    for step in range(1, 7):
        for name, key in (("rollouts", "step"), ("metrics", "step"), ("evals", "train_iter")):
            lines = [line for line in tiny.read_jsonl(ASYNC_RUN / f"{name}.jsonl") if max(line[key], 1) == step]
            with (folder / f"{name}.jsonl").open("a") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
        after_each_step()
    status.end("finished")


@pytest.mark.parametrize("write", [_train_live, pytest.param(_replay_async_run, marks=pytest.mark.extended)])
def test_typing_and_reading_go_on_while_runs_write_and_start(page, studio, model_dir, write):
    def user():
        """It yields whenever the run is to make a step."""
        _open_runs(page, studio)
        expect(_line_of(page, "live")).to_contain_text("running1 of 6")
        colours = _colours(page)
        page.locator(".d-row summary").first.click()
        typed = {"runs": ("ano", "ther"), "curves": ("grad", "_n"), "group": ("0", "/"), "search": ("=", "?")}
        for step, (name, (start, rest)) in enumerate(typed.items(), 2):
            _field(page, name).click()
            page.keyboard.type(start)
            _copy_async_run(f"another{step}")
            yield
            page.evaluate("lookNow()")
            expect(_line_of(page, "live")).to_contain_text(f"{step} of 6")
            _settled(page)
            page.keyboard.type(rest)
            expect(_field(page, name)).to_have_value(start + rest)
            if name == "runs":
                expect(page.get_by_role("option", name="another2")).to_be_visible()
            page.keyboard.press("Escape")
        assert _colours(page) == colours
        expect(page.locator(".d-head").first).to_contain_text("step 1,")
        expect(page.locator(".d-tokens").first).to_be_visible()

        page.get_by_text("Follow the latest").click()
        expect(page.locator(".d-head").first).to_contain_text("step 5,")
        _settled(page)
        _field(page, "step").click()
        page.keyboard.type("3")
        yield
        page.evaluate("lookNow()")
        expect(page.locator(".d-head").first).to_contain_text("step 6,")
        page.keyboard.press("Enter")
        expect(page.locator(".d-head").first).to_contain_text("step 3,")
        yield

    actions = user()
    write(model_dir(), lambda: next(actions))
    page.evaluate("lookNow()")
    expect(_line_of(page, "live")).to_contain_text("finished6 of 6")


def test_the_settings_that_differ_are_shown_and_the_view_stays(page, studio):
    stem = "a-rather-long-name-that-all-the-runs-of-this-experiment-have-in-common-"
    names = [stem + end for end in "abc"]
    for name, lr, seed in zip(names, (0.01, 0.5, 0.5), (0, 0, 7), strict=True):
        _copy_async_run(name, lr=lr, seed=seed)
    _open_runs(page, studio)
    assert sorted(_line_of(page, names[0]).locator(".setting").all_inner_texts()) == ["seed=0", "train.lr=0.01"]
    assert sorted(_line_of(page, names[2]).locator(".setting").all_inner_texts()) == ["seed=7", "train.lr=0.5"]
    expect(page.locator(".verdicts")).to_contain_text(re.compile(r"A.*train.lr=0.01.*B.*train.lr=0.5.*undecided"))
    expect(page.locator(".verdicts svg").first).to_be_visible()
    page.get_by_text("Whole configs").click()
    page.locator(".configs summary").last.click()
    expect(page.locator(".configs code").last).to_be_visible()
    expect(page.locator(".configs code").last).to_contain_text("max_staleness: 1")
    whole = "fields => fields.map(field => field.scrollWidth <= field.clientWidth)"
    assert page.locator(".st-key-runs [data-tag] > span, .st-key-run input").evaluate_all(whole) == [True] * 4

    colours = _colours(page)
    page.locator(".st-key-runs [data-tag] button").first.click()
    expect(_line_of(page, names[0])).to_have_count(0)
    page.keyboard.press("Escape")
    _pick(page, "run", names[2])
    _enter(page, "step", "2")
    expect(page.locator(".d-head").first).to_contain_text("step 2,")
    _pick(page, "group", "4/10")
    page.get_by_text("Show tokens").click()

    def expect_the_same_view():
        expect(page.locator(".d-head b")).to_have_text(["step 2, group 4/10"])
        expect(page.locator(".d-tokens").first).to_be_visible()
        expect(_field(page, "run")).to_have_value(names[2])
        assert _colours(page) == {name: colours[name] for name in names[1:]}
        expect(page).to_have_url(re.compile("tokens=1"))

    expect_the_same_view()
    _copy_async_run("0-newer")
    page.reload()
    expect_the_same_view()
    page.get_by_role("link", name="Config manager").click()
    expect(page.get_by_role("button", name="Save", exact=True)).to_be_visible()
    page.get_by_role("link", name="Runs").click()
    expect_the_same_view()


def test_replies_of_an_async_run_are_underlined_if_trained_and_coloured_against_their_group(page, studio):
    folder = _copy_async_run("async")
    marked = _copy_async_run("marked") / "config.yaml"
    config = yaml.safe_load(marked.read_text())
    config["data"]["system_prompt"] = "<img src=x onerror=ran=1>"
    marked.write_text(yaml.safe_dump(config))
    _open_runs(page, studio)
    expect(page.locator(".verdicts table").first).to_contain_text("<img src=x")  # Also in the comparison, it is text.
    expect(page.get_by_test_id("stMain").locator("img")).to_have_count(0)
    shutil.rmtree(marked.parent)
    _enter(page, "step", "2")
    expect(page.locator(".d-head").first).to_contain_text("step 2,")
    page.get_by_text("Show tokens").click()
    expect(page.locator(".d-tokens").first).to_be_visible()
    is_underlined = """rows => rows.map(row => [...row.querySelectorAll('.d-tokens span')].some(
        token => getComputedStyle(token).borderBottomStyle != 'none'))"""
    # DAPO has dropped the second and the third group, and the first reply of the last is unscored.
    assert page.locator(".d-row").evaluate_all(is_underlined) == [True] * 4 + [False] * 9 + [True] * 3
    expect(page.get_by_text("not trained on", exact=True)).to_have_count(9)

    # Of the rewards -0.83, -1 and 0 of the last group, only the two below its mean match.
    _pick(page, "group", "5/4")
    lines = tiny.read_jsonl(folder / "rollouts.jsonl")
    for line in lines:
        if line["completion"] in ("=1a5", "efd g"):
            line["completion"] += " Needle?"
    tiny.write_jsonl(folder / "rollouts.jsonl", lines)
    _enter(page, "search", "needle")
    expect(page.locator(".d-row mark")).to_have_text(["Needle"] * 2)
    expect(page.locator(".d-score.d-down")).to_have_count(2)
    _enter(page, "search", "?")  # Every prompt has it.
    expect(page.locator(".d-row")).to_have_count(4)
    page.get_by_text("Only replies").click()
    expect(page.locator(".d-row")).to_have_count(2)
    expect(page.locator(".d-head mark")).to_have_count(0)


def test_every_turn_is_shown_with_its_author(page, studio, scripted):
    async def tutor(episode):
        example = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "worked example"}]
        for turn in range(14):
            episode.messages[:] = [*example, {"role": "user", "content": f"question {turn}"}]
            await episode.reply()
        return 1

    said = [f"answer {turn}" for turn in range(14)]
    policy = scripted(said, "rollout.max_turns=20")
    rows = playing.play(policy, [playing.Problem("hi", index=0, draw=0)], 1, workflow=tutor)
    mw.ding_init({"out": "runs/episodes"})
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: setattr(ctx, "rollouts", rows))
        task.use(mw.jsonl_logger())
        task.run(1)
    _open_runs(page, studio)
    expect(page.locator(".d-head")).to_contain_text("assistant, givenworked example")
    expect(page.locator(".d-said code")).to_have_text(said)
    expect(page.locator(".d-row")).to_contain_text("question 13model, turn 14answer 13")
    assert page.locator(".d-row .d-body").evaluate("body => body.scrollHeight <= body.clientHeight")


def test_a_killed_run_an_evaluation_and_a_replaced_run(page, studio, model_dir):
    folder = _copy_async_run("mine")
    hold = "import pathlib, ding_llm.runs.status as s; w = s.StatusWriter(pathlib.Path('runs/mine')); w.running(30)"
    command = [sys.executable, "-c", f"{hold}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        _open_runs(page, studio)
        expect(_line_of(page, "mine")).to_contain_text("running6 of 30")
        process.kill()
    expect(_line_of(page, "mine")).to_contain_text("killed6 of 30")

    _enter(page, "search", "a5")
    page.get_by_text("All steps").click()
    expect(page.locator(".d-row .d-body")).to_have_text(["ha5aa", "=1a5", "=a5a"])
    lines = [line | {"completion": "another"} for line in tiny.read_jsonl(folder / "rollouts.jsonl")]
    lines[0]["completion"] = "new a5"
    shutil.rmtree(folder)
    tiny.write_jsonl(_copy_async_run("mine") / "rollouts.jsonl", lines)
    expect(page.locator(".d-row .d-body")).to_have_text(["new a5"])

    tiny.write_jsonl("held_out.jsonl", tiny.rows(3))
    settings = f"model.path={model_dir()} eval.path=held_out.jsonl eval.samples_per_prompt=2 rollout.max_new_tokens=4"
    assert main(["eval", *settings.split(), "out=runs/scored"]) == 0
    page.goto(studio.url("runs") + "&runs=scored&tokens=1")
    expect(_line_of(page, "scored")).to_contain_text(re.compile(r"evaluation.*reward [\d.]+; greedy reward"))
    overview = r"All pages: sampled: 3 groups, 6 replies, mean reward [\d.]+; greedy: 3 groups, 3 replies, mean"
    expect(page.get_by_text(re.compile(overview))).to_be_visible()
    expect(page.locator(".d-action").first).to_be_visible()
    expect(page.locator(".d-trained")).to_have_count(0)


# The form. Nothing waits for the server between two keys or clicks.


def test_what_train_would_refuse_blocks_saving(form):
    form.unfold("Buffer and replay")
    form.field("buffer.replay.enable").check()
    form.field("buffer.replay.priority_fn").click()
    form.page.get_by_role("option", name="decay_limit_randomization").click()
    form.type("buffer.storage_type", "sql")
    form.save_as("replay.yaml")
    expect(form.result).to_contain_text("Nothing was saved")
    expect(form.messages("buffer.storage_type")).to_contain_text("with no priorities or cooldown")
    form.type("buffer.storage_type", "queue")
    form.type("buffer.path", "buffer.db")
    form.unfold("Rewards and environments")
    form.type("env", "Nowhere-v0")
    form.click("Save")
    expect(form.messages("buffer.path")).to_contain_text("can hold no copy")
    expect(form.messages("env")).to_contain_text("Nowhere")
    expect(form.result).to_contain_text("Nothing was saved")
    assert not Path("replay.yaml").exists()
    form.type("buffer.path", "copy.jsonl")
    form.type("env", "", then="Delete")
    form.click("Save")
    assert form.saved("replay.yaml").buffer.replay.priority_fn == "decay_limit_randomization"


def test_a_name_that_is_typed_into_a_list_of_choices_is_kept(form):
    form.page.get_by_role("textbox", name="Save as").fill("typed.yaml")
    form.type("reward", "my.py:f", then=None)
    form.click("Save")
    assert form.saved("typed.yaml").reward == "my.py:f"
    form.type("algorithm.name", "dpo")
    expect(form.yaml).to_contain_text("name: dpo")
    expect(form.field("algorithm.name")).to_have_value("dpo")
    form.type("algorithm.name", "grpo_v", then="ArrowDown")
    form.page.keyboard.press("Enter")
    expect(form.yaml).to_contain_text("name: grpo_verl")
    form.type("algorithm.name", "ppo", then=None)  # Longer names hold it, and are offered first.
    form.save_as("ppo.yaml")
    cfg = form.saved("ppo.yaml")
    assert (cfg.algorithm.name, cfg.reward) == ("ppo", "my.py:f")


def test_typing_goes_on_while_fields_appear(form):
    keyboard = form.page.keyboard
    form.unfold("Evaluation")
    form.click("Add to eval.sets")
    form.type("eval.sets.0.path", "held.jsonl", then=None)
    form.field("eval.sets.0.name").click()
    keyboard.type("arith")
    expect(form.field("eval.every")).to_be_visible()
    keyboard.type("metic")
    expect(form.field("eval.sets.0.name")).to_be_focused()
    form.click("Add to eval.sets")
    form.type("eval.sets.1.path", "pairs.jsonl", then=None)
    expect(form.yaml).to_contain_text("name: arithmetic")
    form.click("Remove eval.sets.0")
    expect(form.field("eval.sets.0.path")).to_have_value("pairs.jsonl")
    expect(form.field("eval.sets.0.name")).to_have_value("")

    form.type("out", "far/away")
    expect(form.yaml).to_contain_text("out: far/away")
    form.type("train.steps", "17", then=None)
    form.page.get_by_role("link", name="Runs").click()
    expect(form.page.get_by_text(re.compile("There is no run in .*runs or .*far/away"))).to_be_visible()
    form.page.get_by_role("link", name="Config manager").click()
    expect(form.field("train.steps")).to_have_value("17")
    expect(form.field("eval.sets.0.path")).to_be_visible()
    form.type("train.lr", "1e-4", then=None)
    form.save_as("kept.yaml")
    cfg = form.saved("kept.yaml")
    assert (cfg.train.steps, cfg.train.lr, [entry.path for entry in cfg.eval.sets]) == (17, 1e-4, ["pairs.jsonl"])


def test_each_kind_of_data_keeps_its_own(form):
    problems = {"eval.path": "held.jsonl", "data.prompt_key": "question", "algorithm.loss_args": "clip_range: 0.1"}
    pairs = {"eval.path": "pairs.jsonl", "data.prompt_key": "chat", "algorithm.loss_args": "beta: 0.3"}
    for title in ("Data", "Algorithm", "Evaluation"):
        form.unfold(title)
    for place, text in problems.items():
        form.type(place, text)
    form.type("algorithm.name", "dpo")
    for place in pairs:
        expect(form.field(place)).to_have_value("")
    expect(form.result).to_contain_text("Kept for when you return to problems: data.prompt_key, eval.path.")
    for place, text in pairs.items():
        form.type(place, text)
    for name, values in (("grpo", problems), ("dpo", pairs)):
        form.type("algorithm.name", name)
        for place, text in values.items():
            expect(form.field(place)).to_have_value(text)
        expect(form.yaml).to_contain_text(values["algorithm.loss_args"])


def test_missing_paths_warn_and_settings_are_found_by_their_usual_names(form):
    form.type("data.path", "problems.jsnl")
    form.type("model.path", "models/<b>mine")
    expect(form.messages("data.path").locator(".f-warning")).to_contain_text("problems.jsnl does not exist here")
    expect(form.messages("model.path").locator(".f-warning")).to_contain_text("models/<b>mine does not exist here")
    form.page.get_by_role("searchbox", name="Find a setting").press_sequentially("batch size")
    for place in ("rollout.prompts_per_step", "train.groups_per_batch", "train.tokens_per_microbatch"):
        expect(form.field(place)).to_be_visible()
    expect(form.field("train.lr")).to_be_hidden()
    expect(form.page.get_by_text(re.compile("do not apply to this config:.* train.rows_per_batch"))).to_be_visible()


def test_a_file_with_mistakes_opens_to_be_mended(form):
    Path("broken.yaml").write_text("train:\n\tlr: 1\n")
    Path("wrong.yaml").write_text(Path("start.yaml").read_text() + "train: {lr: -1, step: 5, minibatches: 0}\n")
    form.load("broken.yaml")
    message = form.result.locator(".error")
    expect(message).to_contain_text(re.compile("broken.yaml, line 2: not valid YAML: .* Indent with spaces, not tabs"))
    message.click(trial=True)  # Nothing lies over it.
    form.load("wrong.yaml")
    expect(form.field("train.lr")).to_have_value("-1")
    expect(form.messages("train.lr")).to_contain_text("greater than or equal to 0")
    expect(form.messages("train.step")).to_contain_text("Did you mean 'train.steps'")
    form.type("train.minibatches", "2")  # Its section has unfolded.
    form.type("train.lr", "1e-5")
    form.click("Remove train.step")
    expect(form.result.locator(".error")).to_have_count(0)
    form.click("Make reward a weighted sum")
    form.type("reward.1.name", "length")
    form.type("reward.1.args", '{"span_tokens": 8')
    expect(form.messages("reward.1.args")).to_contain_text("reward.1.args is not valid YAML or JSON")
    form.type("reward.1.args", '{"span": 8}')
    expect(form.result).to_contain_text("reward.1.args: The reward LengthReward has no argument 'span'")
    form.type("reward.1.args", '{"span_tokens": 8}', then=None)
    form.save_as("mended.yaml")
    cfg = form.saved("mended.yaml")
    assert (cfg.train.lr, cfg.train.minibatches, cfg.reward[1].args) == (1e-5, 2, {"span_tokens": 8})
