"""The config manager, through its plain functions and through the form."""

import json
import os
import socket
import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest
import tiny
import yaml
from streamlit import config as streamlit_config
from streamlit import net_util
from streamlit.testing.v1 import AppTest

from ding_llm import InputError, recipes
from ding_llm.buffer import experience_buffer
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.buffer.stores import sql_client
from ding_llm.config import Config, load_config
from ding_llm.config.applicability import training_rules
from ding_llm.config.changes import flat
from ding_llm.config.schema import OPTIMIZERS, DataConfig, TasksetEntry, all_keys
from ding_llm.data.layouts import read_examples, read_pairs
from ding_llm.policies.presets import PRESETS
from ding_llm.preflight import recipe_facts
from ding_llm.rewards import REWARD_FN
from ding_llm.studio import get_train_batch_size, get_train_batch_size_per_gpu, launch, parse_priority_fn_args
from ding_llm.studio.config_checks import check
from ding_llm.studio.config_draft import Draft
from ding_llm.studio.config_editor import GPUS, SCALES_BATCH, Editor
from ding_llm.studio.config_fields import settings
from ding_llm.studio.config_file import save
from ding_llm.studio.config_form import describe, walk
from ding_llm.studio.serving import _isolate_streamlit

BASE = {"model.path": "some/model", "data.path": "some/data"}
JSD = {"algorithm.name": "jsd", "algorithm.teacher_path": "some/model"}


def _page(config):
    from ding_llm.studio import config_page

    config_page.show(config)


class Form:
    """The form on a file of `values`, edited as the browser does it."""

    def __init__(self, values=None):
        self.editor = Editor()
        if values:
            Path("start.yaml").write_text(
                values if isinstance(values, str) else yaml.safe_dump(values, default_style='"')
            )
            self.editor.draft = Draft("start.yaml")
        self.draw()

    def draw(self):
        self.resolved = self.editor.draft.resolve()
        self.findings = check(self.resolved, self.editor.gpus)
        sections = json.loads(json.dumps(describe(self.editor, self.resolved, self.findings)))["sections"]
        shown = [field for section in sections for field in section["fields"] if not field.get("hidden")]
        self.fields = {field["place"]: field for field in walk(shown)}

    def edit(self, action, place, value=None):
        self.editor.apply([{"number": self.editor.applied + 1, "action": action, "place": place, "value": value}])

    def enter(self, values):
        for place, value in values.items():
            self.edit("set", place, value)
        self.draw()

    def click(self, action, place):
        self.edit(action, place)
        self.draw()

    def shows(self, place):
        return place in self.fields

    def text(self, place):
        return self.fields[place]["value"]

    def messages(self, place):
        return "\n".join(message["text"] for message in self.fields[place]["messages"])

    @property
    def errors(self):
        return "\n".join(finding.text for finding in self.findings if finding.blocks)

    @property
    def cfg(self):
        Path("shown.yaml").write_text(self.resolved.as_yaml())
        return load_config("shown.yaml")


class Page:
    """The page's buttons, which are Streamlit's own, on a file of `values`."""

    def __init__(self, values):
        Path("start.yaml").write_text(yaml.safe_dump(values))
        self.app = AppTest.from_function(_page, args=("start.yaml",), default_timeout=120)
        assert not self.app.run().exception

    def click(self, key, **texts):
        for field, text in texts.items():
            self.app.text_input(field).set_value(text)
        assert not self.app.button(key).click().run().exception

    def notices(self, tone):
        bodies = [html.proto.body for html in self.app.get("html")]
        return "\n".join(unescape(body) for body in bodies if f'class="{tone}"' in body)


@pytest.fixture(autouse=True)
def _base_exists(_isolated):
    Path("some/data").mkdir(parents=True)
    Path("some/model").mkdir()
    Path("some/model/config.json").touch()


def _values(cfg):
    return flat(cfg.model_dump(mode="json"))


def _findings(values, gpus=None):
    draft = Draft(BASE)
    for key, value in values.items():
        draft.set(key, value)
    return [(finding.blocks, finding.text) for finding in check(draft.resolve(), gpus)]


def test_batch_sizes():
    assert get_train_batch_size({}) == get_train_batch_size_per_gpu({}) == 64
    cfg = {"rollout": {"prompts_per_step": 96, "samples_per_prompt": 5}, "distributed": {"learners": 7}}
    assert (get_train_batch_size(cfg), get_train_batch_size_per_gpu(cfg)) == (480, 68)
    assert get_train_batch_size(cfg | {"train.groups_per_batch": 3}) == 15
    offline = {"algorithm.name": "dpo", "train.rows_per_batch": 2, "distributed.learners": 4}
    assert (get_train_batch_size(offline), get_train_batch_size_per_gpu(offline)) == (2, 1)
    split = {"distributed.collectors": 2, "distributed.evaluator": True, "vllm.tensor_parallel_size": 2}
    assert get_train_batch_size_per_gpu(split, gpus=8) == 32
    for gpus in (6, 0):
        with pytest.raises(InputError, match=f"No GPU is left to train on: sampling takes 6 of {gpus}"):
            get_train_batch_size_per_gpu(split, gpus)


def test_priority_arguments_count_only_for_their_own_function():
    stored = json.dumps({"priority_fn": "linear_decay", "fn_args": {"decay": 0.5}})
    assert parse_priority_fn_args(stored) == {"decay": 0.5}
    other = parse_priority_fn_args(stored, "decay_limit_randomization")
    assert other == {"decay": 2.0, "use_count_limit": 3, "sigma": 0.0}
    for text in ("", None, "{", "[1]", "3", "null", '{"priority_fn": "linear_decay", "fn_args": [1]}'):
        assert parse_priority_fn_args(text) == {"decay": 2.0}


def test_the_package_needs_neither_streamlit_nor_torch_until_it_is_launched():
    script = "import sys; sys.modules.update(streamlit=None, torch=None); import ding_llm.studio as s; s.launch([], 1)"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stderr
    assert "InputError: The studio cannot import streamlit" in error
    assert '".[studio]"' in error


def test_a_busy_port_and_bad_files_are_refused_before_serving():
    Path("typo.yaml").write_text("train: {steps: 1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for paths, words in (
            ([], f"port {port}: Address already in use. Choose another with --port"),
            (["absent.yaml"], "absent.yaml does not exist"),
            (["typo.yaml"], "line 1: not valid YAML"),
            (["typo.yaml", "absent.yaml"], "opens one config"),
        ):
            with pytest.raises(InputError, match=words):
                launch(paths, port)


@pytest.mark.parametrize("lost", ["get_config_files", "get_external_ip", "get_internal_ip", "server.allowedHosts"])
def test_a_streamlit_that_cannot_be_kept_to_this_machine_is_refused(monkeypatch, lost):
    places = vars(streamlit_config), vars(net_util), streamlit_config._config_options_template
    for place in places:
        for name in place.keys() & {"get_config_files", "get_external_ip", "get_internal_ip", "_config_options"}:
            monkeypatch.setitem(place, name, place[name])  # To be restored.
        monkeypatch.delitem(place, lost, raising=False)
    with pytest.raises(InputError, match=f"cannot keep Streamlit .* to this machine: .*{lost}.* Run: pip install"):
        _isolate_streamlit(8501)


# Between them, every key applies. Each lists what makes keys appear, which is therefore not entered again.
SCENES = [
    {"algorithm.name": "dpo", "distributed.learners": 2, "eval.path": "held", "lora.rank": 2, "wandb.enable": True}
    | {"data.path": "rows", "eval.split": "dev"},
    {"data.rollouts_path": "old", "buffer.storage_type": "sql", "buffer.replay.enable": True}
    | {"buffer.replay.priority_fn": "decay_limit_randomization"},
    {"algorithm.loss": "mine.py:loss", "env": "Mine-v0", "data.workflow_key": "how", "eval.seeds": 2}
    | {"distributed.collectors": 1, "distributed.max_staleness": 1, "algorithm.kl_coef": 1.0}
    | {"algorithm.kl_penalty_coef": 1.0, "rollout.engine": "vllm"}
    | {"algorithm.advantage": "mine.py:advantage", "algorithm.overlong_buffer_tokens": 1},
]


def _another_value(setting):
    """What to enter, and the value that it stands for. None where a list needs clicks, or there is one value only."""
    if setting.kind == "flag":
        return not setting.default, not setting.default
    if texts := setting.choices():
        choices = zip(texts, setting.options or texts, strict=True)
        return next(((text, value) for text, value in choices if value != setting.default), None)
    if setting.kind == "entries":
        return None
    tries = {
        "number": [("7", 7), ("2.5e-1", 0.25)],
        "text": [("1e-5", "1e-5"), ("cpu", "cpu")],
        "names": [("a, b", ["a", "b"])],
        "yaml": [("a: 1e-5", {"a": 1e-5}), ("[0.5, 0.6]", [0.5, 0.6]), ("a: {}", {"a": {}})],
    }
    tries["yaml"].append((r'["a, b", "\n"]', ["a, b", "\n"]))
    for text, value in tries[setting.kind]:
        try:
            load_config({setting.key: value})
        except InputError:
            continue
        return text, value
    raise AssertionError(f"The form takes no known value for {setting.key}.")


def test_every_key_can_be_set_in_the_form_and_comes_back_from_its_file():
    assert list(settings()) == list(all_keys())
    switches, reached = {key for scene in SCENES for key in scene}, set()
    for scene in SCENES:
        form = Form({"out": "run"} | scene)
        shown = {key for key in all_keys() if form.shows(key)}
        assert scene.keys() <= shown
        entered = {key: pair for key in sorted(shown - switches) if (pair := _another_value(settings()[key]))}
        form.enter({key: text for key, (text, _) in entered.items()})
        expected = _values(load_config(scene | {key: value for key, (_, value) in entered.items()}))
        assert _values(form.cfg) == expected
        assert Draft("shown.yaml").resolve().as_yaml() == form.resolved.as_yaml()
        reached |= shown
    assert reached == set(all_keys())


def test_a_file_loses_nothing_on_its_way_through():
    texts = ["1e-5", "no", "007", "null", " two\n  \nlines \r\n", "a\x85b\u2028", "é😀", "", "# x: [y]"]
    entry = {"path": "a.jsonl", "system_prompt": "", "reward": ["numeric", {"name": "length", "weight": -1}]}
    values = {
        "env_args": {"texts": texts, "none": None},
        "data": {"tasksets": [entry], "pipeline": {"operators": [{"name": "x", "args": {"y": [1]}}]}},
        "train": {"max_grad_norm": None, "lr": 1.2345678901234e-7, "rows_per_batch": 3},
        "critic.lr": 0.5,
        "seed": 2**70,
        "out": "run",
    }
    form = Form(values)
    assert form.cfg == load_config(values)
    assert form.shows("critic.lr")  # It does not apply, but the file has it.
    assert not form.shows("critic.path")
    for run in Path(__file__).parents[1].glob("fixtures/**/config.yaml"):
        Path("again.yaml").write_text(Draft(run).resolve().as_yaml())
        assert load_config("again.yaml") == load_config(run)


def test_an_empty_form_names_what_it_needs(monkeypatch):
    for registry in (REWARD_FN, PRIORITY_FUNC):
        monkeypatch.setitem(registry._entries, "late", len)
    form = Form()
    assert list(form.fields)[:3] == ["model.path", "algorithm.name", "data.path"]
    assert not form.messages("model.path")
    assert "out" not in form.cfg.model_fields_set
    assert _values(form.cfg) | {"out": ""} == _values(Config()) | {"out": ""}
    form.enter({"train.lr": "fast", "algorithm.loss_args": "{a: ", "buffer.replay.enable": True})
    for words in ("Set model.path", "Set data.path", "train.lr='fast'", "loss_args is not valid YAML"):
        assert words in form.errors
    assert form.fields["algorithm.name"]["choices"] == list(PRESETS)
    assert form.fields["train.optimizer"]["choices"] == list(OPTIMIZERS)
    assert form.fields["reward"]["choices"] == list(REWARD_FN)
    assert form.fields["buffer.replay.priority_fn"]["choices"] == list(PRIORITY_FUNC)
    assert form.fields["buffer.replay.priority_fn_args"]["placeholder"] == "{decay: 2.0}"


def test_text_for_the_model_keeps_its_spaces_and_may_have_several_lines():
    form, texts = (
        Form(BASE | JSD),
        {"data.system_prompt": " Be brief.\n", "algorithm.teacher_hint": "\nHint: {answer} "},
    )
    assert [form.fields[key]["widget"] for key in texts] == ["lines"] * 2
    form.enter(texts)
    assert {key: form.cfg.value_of(key) for key in texts} == texts


def test_an_edit_that_is_sent_again_is_applied_once():
    editor = Editor()
    edits = [{"number": 1, "action": "add", "place": "eval.sets"}]
    editor.apply(edits)
    editor.apply([*edits, {"number": 2, "action": "set", "place": "eval.sets.0.path", "value": "held"}])
    assert (editor.draft.values, editor.applied) == ({"eval.sets": [{"path": "held"}]}, 2)


def test_what_is_hidden_skips_its_check_and_is_remembered():
    form = Form(BASE | {"buffer.replay.enable": True, "reward": "exact_match"})
    form.enter({"buffer.replay.reuse_cooldown_time": "-1"})
    assert "reuse_cooldown_time='-1'" in form.errors
    form.enter({"algorithm.name": "sft"})
    assert not form.errors
    assert not form.shows("reward") and not form.shows("rollout.temperature") and form.shows("train.rows_per_batch")
    assert form.resolved.left_out == ["reward", "buffer.replay.enable", "buffer.replay.reuse_cooldown_time"]
    assert (form.cfg.reward, form.cfg.data.path) == (None, "some/data")
    form.enter({"data.path": "sqlite:///examples.db"})
    assert not form.shows("data.split")
    form.enter({"algorithm.name": "grpo"})
    assert form.text("data.path") == form.cfg.data.path == "some/data"
    assert (form.text("algorithm.name"), form.text("buffer.replay.reuse_cooldown_time")) == ("grpo", "-1")
    form.enter({"buffer.replay.reuse_cooldown_time": "null"})
    assert (form.cfg.reward, form.cfg.buffer.replay.reuse_cooldown_time) == ("exact_match", None)


def test_each_kind_of_data_and_each_loss_keeps_its_own_values():
    problems = {"eval.path": "held.jsonl", "data.prompt_key": "question", "algorithm.loss_args": "clip_range: 0.1"}
    pairs = {"eval.path": "pairs.jsonl", "data.prompt_key": "chat", "algorithm.loss_args": "beta: 0.3"}
    form = Form(BASE)
    form.enter(problems | {"algorithm.name": "dpo"})
    assert [form.text(key) for key in pairs] == ["", "", ""]
    assert form.editor.draft.memory.set_aside(form.editor.draft.values) == {
        "problems": ["data.prompt_key", "eval.path"],
        "the loss ppo": ["algorithm.loss_args"],
    }
    form.enter(pairs)
    for name, expected in (("dpoo", pairs), ("rloo", problems), ("dpo", pairs)):
        form.enter({"algorithm.name": name})
        assert {key: form.text(key) for key in expected} == expected
    form.enter({"algorithm.name": "sapo"})
    assert (form.cfg.eval.path, form.cfg.algorithm.loss_args, form.errors) == ("held.jsonl", {}, "")


def test_a_file_with_mistakes_opens_with_each_at_its_field():
    form = Form(
        """
        model.path: some/model
        data: {path: some/data, shuffle: maybe}
        train: {lr: -1, step: 5}
        reward: [{name: length, weight: heavy}]
        eval.sets: [{pth: held}]
        rollout.repetition_penalty: 1
        """
    )
    mistakes = {place: form.messages(place) for place in form.fields if form.messages(place)}
    assert mistakes.keys() == {"data.shuffle", "train.lr", "train.step", "reward.0.weight", "eval.sets"}
    assert "Did you mean 'train.steps'" in mistakes["train.step"]
    assert [form.text(place) for place in ("train.lr", "train.step", "eval.sets")] == ["-1", "5", "[{pth: held}]"]
    form.click("remove", "train.step")
    form.enter(
        {"train.lr": "1e-5", "data.shuffle": "false", "reward.0.weight": "2", "eval.sets": "[{path: some/data}]"}
    )
    assert not form.findings
    assert form.text("eval.sets.0.path") == "some/data"
    assert (form.cfg.train.lr, form.cfg.data.shuffle, form.cfg.reward[0].weight) == (1e-5, False, 2)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["~nobody-here/a\0.py:f", "x" * 300, "[1, {a: [null]}]"])
def test_no_text_in_any_field_breaks_the_form(text):
    for setting in settings().values():
        if setting.kind in ("flag", "number", "option") and setting.key not in ("distributed.learners", "seed"):
            continue
        editor = Editor()
        editor.draft.values |= BASE | {"buffer.replay.enable": True, "eval.path": "some/data"}
        editor.apply([{"number": 1, "action": "set", "place": setting.key, "value": text}])
        resolved = editor.draft.resolve()
        sections = describe(editor, resolved, check(resolved))["sections"]
        assert setting.key in [field["place"] for section in sections for field in section["fields"]]


def test_a_set_of_an_agents_seeds_is_not_blank():
    form = Form(BASE)
    form.click("add", "eval.sets")
    form.enter({"eval.sets.0.agent": "own.py:solve"})
    assert form.cfg.eval.sets == [TasksetEntry(agent="own.py:solve")]


def test_entries_are_added_and_removed():
    form = Form(BASE)
    for _ in range(3):
        form.click("add", "eval.sets")
    assert all(form.shows(f"eval.sets.0.{name}") for name in TasksetEntry.model_fields)
    placeholders = [form.fields[f"eval.sets.0.{name}"]["placeholder"] for name in ("split", "answer_key")]
    assert placeholders == ["test", "as data.answer_key"]
    form.enter({"eval.sets.0.path": "first", "eval.sets.2.path": "third", "eval.sets.2.split": "dev"})
    assert [entry.path for entry in form.cfg.eval.sets] == ["first", "third"]
    assert form.resolved.left_out == ["eval.sets.1 (no path)"]
    assert "third does not exist" in form.messages("eval.sets.2.path")
    form.click("remove", "eval.sets.0")
    assert [form.text(f"eval.sets.{place}.path") for place in (0, 1)] == ["", "third"]
    assert form.cfg.eval.sets == [TasksetEntry(path="third", split="dev")]
    form.click("add", "reward")
    assert "reward.1.name is missing" in form.messages("reward.1.name")
    form.enter({"reward.1.name": "length", "reward.1.weight": "-0.5", "reward.1.args": '{"span_tokens": '})
    assert "reward.1.args is not valid YAML or JSON" in form.messages("reward.1.args")
    form.enter({"reward.1.args": '{\t"span_token": 8}'})
    assert "Did you mean 'span_tokens'" in form.messages("reward.1.args")
    assert [(entry.name, entry.weight) for entry in form.cfg.reward] == [("numeric", 1), ("length", -0.5)]


def test_a_set_batch_keeps_its_size_per_learner():
    form = Form(BASE | {"algorithm.name": "sft", "train.rows_per_batch": 12, "distributed.learners": 2})
    form.enter({"distributed.learners": "4"})
    assert form.text("train.rows_per_batch") == "24"
    assert [metric.value for metric in Page(form.cfg.model_dump(mode="json")).app.metric] == ["24", "6", "4"]
    form.enter({SCALES_BATCH: False, "distributed.learners": "5", GPUS: "4"})
    assert "24 rows is not divisible by 5" in form.messages("distributed.learners")
    assert "4 GPUs have room for distributed.learners=4" in form.errors


def test_a_batch_goes_on_scaling_after_it_has_passed_through_the_default():
    draft = Draft({"algorithm.name": "sft", "train.rows_per_batch": 16})
    for learners in (2, 4, 1):
        draft.set("distributed.learners", learners)
        assert draft.resolve().cfg.train.rows_per_batch == 16 * learners


def test_each_priority_function_has_its_own_arguments():
    draft = Draft({"buffer.replay": {"enable": True, "priority_fn_args": {"decay": 1}}})
    draft.set("buffer.replay.priority_fn", "decay_limit_randomization")
    assert draft.resolve().cfg.buffer.replay.priority_fn_args == {}
    draft.set("buffer.replay.priority_fn", "linear_decay")
    assert draft.resolve().cfg.buffer.replay.priority_fn_args == {"decay": 1}


@pytest.mark.parametrize(
    ("values", "blocks", "words"),
    [
        ({"data.epochs": "0"}, True, "data.epochs='0'"),
        ({"rollout.prompts_per_step": "0"}, True, "greater than or equal to 1"),
        ({"buffer.storage_type": "sql", "buffer.max_retry_times": "0"}, True, "buffer.max_retry_times"),
        ({"rollout.temperature": "0"}, True, "greater than 0"),
        ({"rollout.temperature": "2.5"}, False, "mostly noise"),
        ({"algorithm.name": "dpo", "data.path": None}, True, "Hub id of pairs"),
        ({"algorithm.name": "grpoo"}, True, "Did you mean 'grpo'"),
        ({"reward": "numerc"}, True, "Did you mean 'numeric'"),
        ({"reward": "absent.py:score"}, True, "absent.py does not exist"),
        ({"data.path": "absent.jsonl"}, False, "absent.jsonl does not exist"),
        ({"data.path": "some/rows.jsnl"}, False, "some/rows.jsnl does not exist"),
        ({"model.path": "models/absent"}, False, "models/absent does not exist"),
        ({"model.path": "./absent"}, False, "The model folder ./absent does not exist"),
        ({"model.path": "some/data"}, False, "holds no config.json"),
        ({"buffer.path": "${env:DING_LLM_UNSET}"}, False, "DING_LLM_UNSET is not set here"),
        ({"out": "some"}, True, "already holds a run"),
        ({"eval.sets": [{"path": "some/data", "workflow": "tool"}]}, True, "Did you mean 'tools'"),
        ({"algorithm.loss_args": {"clip_rang": 1}}, True, "has no argument 'clip_rang'"),
        ({"algorithm.name": "on_policy_distill"}, True, "needs a teacher"),
        ({"algorithm.name": "mix"}, True, "data.expert_path"),
        ({"train.groups_per_batch": "2"}, True, "data would pile up"),
        ({"buffer.replay.enable": True, "buffer.replay.priority_fn_args": {"sigma": 1}}, True, "no argument 'sigma'"),
        ({"eval.path": "some/data", "eval.sets": [{"path": "some/data"}]}, True, "Make those an entry"),
        ({"resume": True}, True, "Set out"),
        ({"algorithm.name": "dapo", "train.schedule": "linear"}, True, "set only train.steps"),
        (JSD | {"buffer.input_save_path": "a.jsonl"}, True, "Set reward"),
    ],
)
def test_checks(values, blocks, words):
    ((found_blocks, text),) = _findings(values)
    assert found_blocks == blocks
    assert words in text


def test_gpus_are_counted_and_own_code_is_not_run():
    assert _findings({"distributed.collectors": "2", "distributed.learners": "2"}, 4) == []
    assert "No GPU is left" in _findings({"distributed.collectors": "2"}, 2)[0][1]
    Path("mine.py").write_text("open('ran', 'w')")
    assert _findings(dict.fromkeys(["algorithm.loss", "algorithm.advantage", "reward", "env"], "mine.py:f")) == []
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", PRESETS)
def test_the_form_offers_nothing_that_training_would_refuse_as_unused(name):
    resolved = Draft(BASE | {"algorithm.name": name}).resolve()
    rules = training_rules(resolved.cfg, recipe_facts(resolved.cfg))
    refused = {key for rule in rules if rule.if_set == "refuse" and not rule.applies for key in rule.keys}
    assert refused
    assert refused & settings().keys() <= resolved.hidden


def test_the_form_keeps_the_importance_cap_of_a_run_in_one_process():
    draft = Draft(BASE)
    draft.set("algorithm.importance_cap", "3")
    assert draft.resolve().cfg.algorithm.importance_cap == 3
    draft.set("algorithm.importance_correction", False)
    assert draft.resolve().left_out == ["algorithm.importance_cap"]


def test_a_file_is_replaced_only_on_request():
    page = Page(BASE)
    before = Path("start.yaml").read_text()
    page.click("save")
    assert "start.yaml exists" in page.notices("warning")
    Path("other.yaml").write_text("seed: 1")
    page.click("replace", file_field="other.yaml")
    assert (Path("start.yaml").read_text(), Path("other.yaml").read_text()) == (before, "seed: 1")
    page.click("save")
    page.click("replace")
    assert load_config("other.yaml").model.path == "some/model"
    assert page.app.code[0].value == "ding-llm train other.yaml"
    Path("broken.yaml").write_text("train: [")
    page.click("load", open_path="broken.yaml")
    assert "broken.yaml, line 1: not valid YAML" in page.notices("error")
    assert "some/model" in page.app.code[-1].value
    Path("bad.yaml").write_text("rollout: {repetition_penalty: 1.2}\n'**<b>': 1")
    page.click("load", open_path="bad.yaml")
    assert "rollout.repetition_penalty is refused" in page.notices("error")
    assert any("**&lt;b&gt;" in html.proto.body for html in page.app.get("html"))
    assert page.app.text_input("file_field").value == "bad.yaml"


def test_a_new_config_is_saved_as_config_yaml():
    app = AppTest.from_function(_page, args=(None,), default_timeout=120).run()
    assert app.text_input("file_field").value == "config.yaml"


def test_only_what_this_machine_lacks_can_be_saved_all_the_same():
    page = Page(BASE | {"reward": "later.py:score"})
    page.click("save", file_field="new.yaml")
    assert "later.py does not exist" in page.notices("error")
    assert not Path("new.yaml").exists()
    page.click("elsewhere")
    assert load_config("new.yaml").reward == "later.py:score"
    page = Page(BASE | {"reward": "later.py:score", "distributed.max_staleness": 1})
    page.click("save", file_field="never.yaml")
    assert "elsewhere" not in [button.key for button in page.app.button]
    assert not Path("never.yaml").exists()


def test_saving_keeps_links_and_modes_and_the_record_of_a_run():
    Path("real.yaml").touch(0o600)
    Path("link.yaml").symlink_to("real.yaml")
    assert save("seed: 1\n", "link.yaml", replace=True)
    assert (Path("real.yaml").read_text(), Path("real.yaml").stat().st_mode & 0o777) == ("seed: 1\n", 0o600)
    Path("metrics.jsonl").touch()
    for name, words in (
        ("config.yaml", "record of a run"),
        ("a.py", "End it in"),
        ("real.yaml/a.yaml", "Cannot write"),
    ):
        with pytest.raises(InputError, match=words):
            save("seed: 2\n", name, replace=True)
    assert not save("seed: 2\n", "real.yaml", saved_before="seed: 0\n")
    assert save("seed: 2\n", "real.yaml", saved_before="seed: 1\n")
    assert Path("real.yaml").read_text() == "seed: 2\n"
    assert sorted(os.listdir()) == ["link.yaml", "metrics.jsonl", "real.yaml", "some"]


def test_pairs_in_other_columns_train_from_the_form(model_dir):
    tiny.write_jsonl("pairs.jsonl", [{"prompt": "1+1=?", "good": "2", "bad": "3", "chosen": "", "rejected": ""}] * 2)
    form = Form({"model.path": model_dir(), "data.path": "pairs.jsonl", "out": "run"})
    form.enter({"algorithm.name": "dpo"})
    form.enter({"data.chosen_key": "good", "data.rejected_key": "bad", "train.rows_per_batch": "2"})
    assert not form.errors
    save(form.resolved.as_yaml(), "dpo.yaml")
    assert recipes.train("dpo.yaml").train_iter == 1
    rows = [("line 1", {"prompt": "?", "chosen": "a", "rejected": "b"})]
    swapped = DataConfig(chosen_key="rejected", rejected_key="chosen")
    assert read_pairs(swapped, "pairs", rows)[0].replies == ["b", "a"]
    for name, words in (("god", "no column 'god', which data.chosen_key names"), ("rejected", "Both replies")):
        with pytest.raises(InputError, match=words):
            read_pairs(DataConfig(chosen_key=name), "pairs", rows)


def test_conversations_may_be_in_a_column_of_any_name():
    turns = [{"role": "user", "content": "1+1=?"}, {"role": "assistant", "content": "2"}]
    assert read_examples(DataConfig(prompt_key="chat"), "rows", [("line 1", {"chat": turns})])[0].replies == [turns]
    for prompt in (turns[:1], "1+1=?"):
        with pytest.raises(InputError, match="cannot tell what to train on"):
            read_examples(DataConfig(prompt_key="chat"), "rows", [("line 1", {"chat": prompt})])


def test_the_retry_settings_reach_the_store(monkeypatch):
    asked = set()
    monkeypatch.setattr(sql_client, "retrying", lambda action, *settings: asked.add(settings) or action())
    cfg = {"buffer": {"storage_type": "sql", "max_retry_times": 7, "max_retry_interval": 0.5}}
    store = experience_buffer(cfg)
    store.push(tiny.experiences()[:3])
    store.disconnect()
    assert asked == {(7, 0.5)}
