"""The config manager in a real browser, with real typing. Nothing waits for the server between two keys or clicks."""

import os
import re
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from test_studio_browser import _QUIET, _WATCHED

from ding_llm.config import load_config

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A browser window, the studio's URL, and its folder, which has a config to begin with."""
    if not (chromium := shutil.which("chromium")) and not os.environ.get("DING_LLM_REQUIRE_BROWSER"):
        pytest.skip("needs chromium")
    assert chromium, "DING_LLM_REQUIRE_BROWSER is set, but chromium is not on PATH."
    folder = tmp_path_factory.mktemp("form")
    (folder / "model").mkdir()
    for name in ("model/config.json", "problems.jsonl", "held.jsonl", "pairs.jsonl"):
        (folder / name).touch()
    (folder / "my.py").write_text("open('ran', 'w')")
    (folder / "start.yaml").write_text("model.path: model\ndata.path: problems.jsonl\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", _WATCHED, "studio", "start.yaml", "--port", str(port)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    flags = [*_QUIET.split(), "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=60_000)
    with subprocess.Popen(command, cwd=folder, text=True, **streams) as process, sync_playwright() as playwright:
        try:
            assert select.select([process.stdout], [], [], 120)[0], "The studio did not start."
            url = process.stdout.readline().removeprefix("The studio is at ").strip()
            with playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
                window = browser.new_context(viewport={"width": 1400, "height": 1000})
                window.set_default_timeout(60_000)
                yield window, url, folder
        finally:
            process.kill()
        output = process.stdout.read()
    assert "REACHED OUT" not in output
    assert "Traceback" not in output
    assert not (folder / "ran").exists()


class Form:
    def __init__(self, page):
        self.page = page
        self.yaml = page.get_by_test_id("stCode").last
        self.result = page.locator(".st-key-result")

    def field(self, place):
        return self.page.locator(f'[id="f:{place}"]')

    def messages(self, place):
        return self.page.locator(f'[id="f-messages:{place}"]')

    def type(self, place, text, then="Tab"):
        """Click into a field, and type over what it has."""
        self.field(place).click()
        self.page.keyboard.press("Control+A")
        self.page.keyboard.type(text)
        if then:
            self.page.keyboard.press(then)

    def unfold(self, title):
        self.page.locator("summary").get_by_text(title, exact=True).click()

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def save_as(self, name):
        self.page.get_by_role("textbox", name="Save as").fill(name)
        self.click("Save")

    def saved(self, name):
        expect(self.result).to_contain_text(f"ding-llm train {name}")
        return load_config(name)

    def load(self, name):
        self.page.get_by_role("textbox", name="A file on this machine").fill(name)
        self.click("Load")


@pytest.fixture
def form(studio, monkeypatch):
    """A new tab on the first config."""
    window, url, folder = studio
    monkeypatch.chdir(folder)
    with window.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        form = Form(page)
        expect(form.field("model.path")).to_have_value("model")
        yield form
        expect(page.get_by_test_id("stException")).to_have_count(0)
        assert errors == []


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

    form.type("train.steps", "17", then=None)
    form.page.get_by_role("link", name="Runs").click()
    expect(form.page.get_by_text("There is no run in")).to_be_visible()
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
    form.unfold("Open a file")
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
