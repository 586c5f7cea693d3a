"""Every fenced block of every page runs, and the pages' links, keys and commands exist."""

import csv
import functools
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import manual
import playing
import pytest
import sweeping
import tiny
import tiny_vision
import yaml
from manual import FILES, PAGES, check_command, extras, file_name

from ding_llm import cli, recipes
from ding_llm.config import load_config
from ding_llm.config.foreign_keys import VERL
from ding_llm.config.schema import Config, all_keys
from ding_llm.data import Problem, load_problems
from ding_llm.framework import Parallel, task
from ding_llm.rewards import Scorer

EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
KINDS = ["lake", "calculator", "single_turn"]
ROWS = [
    {
        "question": f"{n}+1?",
        "answer": n + 1,
        "kind": KINDS[n % 3],
        "ease": n,
        "weak_pass_rate": 0,
        "strong_pass_rate": 1,
    }
    for n in range(4)
]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory, text_model):
    """`stand_in(hub_id)` is the folder of a tiny model of the same kind."""

    @functools.cache
    def get(hub_id):
        for name, architecture in {"SmolVLM": "idefics3", "Qwen3.5": "qwen3_5"}.items():
            if name in hub_id:
                return tiny_vision.save_model(tmp_path_factory.mktemp("vision"), architecture)
        return text_model("qwen3") if "Qwen3" in hub_id else text_model()

    return get


def shrink(cfg, stand_in):
    """Make a config's run take a moment, on a tiny model."""
    if not cfg.model.path:
        return cfg
    if not Path(cfg.model.path).exists():
        assert re.fullmatch(r"(?!runs/)[\w-]+/[\w.-]+", cfg.model.path), "Neither a folder nor a Hub id."
        cfg.model.path = stand_in(cfg.model.path)
    for key in ("prompts_per_step", "samples_per_prompt", "max_turns", "max_new_tokens"):
        setattr(cfg.rollout, key, min(getattr(cfg.rollout, key), 2))
    cfg.train.steps = min(cfg.train.steps or 2, 2)
    if cfg.evaluates:
        cfg.eval.max_problems = 2
    if "math_verify" in repr(cfg.reward):
        cfg.reward_workers = 0  # A worker takes seconds to start.
    if re.match(r"runs/\d{8}-", cfg.out) and not cfg.resume:  # Two runs may begin within a second.
        while Path(cfg.out).exists():
            cfg.out += "_"
    return cfg


def needs_more(cfg):
    """Ray, vLLM and W&B take seconds to start, and a judge needs a server. They have tests of their own."""
    if "name='judge'" in repr(cfg.reward):
        return True
    roles = cfg.distributed
    return roles.collectors or roles.evaluator or roles.learners > 1 or cfg.rollout.engine == "vllm" or cfg.wandb.enable


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stand_in):
    """What the pages take a reader to have: data, the files of other pages, and a finished run."""
    root = tmp_path_factory.mktemp("reader")
    for name in ("problems", "test", "math", "mixed", "held_out"):
        tiny.write_jsonl(root / f"{name}.jsonl", ROWS)
    (root / "pictures").mkdir()
    (root / "pictures/three.png").write_bytes(tiny_vision.png())
    tiny.write_jsonl(root / "counting.jsonl", [row | {"image": "pictures/three.png"} for row in ROWS])
    with (root / "trivia.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(ROWS[0]), *(row.values() for row in ROWS)])
    for name, code in FILES.items():
        (root / name).write_text(code, encoding="utf-8")
    paths = [f"data.path={root / 'problems.jsonl'}", f"eval.path={root / 'test.jsonl'}", f"out={root / 'runs/mine'}"]
    recipes.train(shrink(load_config(root / "config.yaml", paths), stand_in))
    return root


@pytest.fixture
def reader(folder, stand_in, monkeypatch, tmp_path):
    validate, train = Config.model_validate, recipes.train
    monkeypatch.setattr(Config, "model_validate", lambda tree: shrink(validate(tree), stand_in))
    monkeypatch.setattr(recipes, "train", lambda cfg: needs_more(cfg) or train(cfg))
    # In one process, a task has the middleware of all roles.
    monkeypatch.setattr(Parallel, "runner", lambda workers: lambda main, *args: main(*args))
    monkeypatch.setattr("ding_llm.studio.launch", lambda paths, port: 0)
    sweeping.in_this_process(monkeypatch)
    monkeypatch.setattr("sys.stdin", io.StringIO("1+1?\n"))  # For `ding-llm chat`.
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("JUDGE_KEY", "key-of-the-docs")
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return Reader()


class Reader:
    """Follows a page from top to bottom, with a method for each language."""

    def __init__(self):
        self.names = {"__name__": "__main__"}

    def follow(self, language, code):
        assert language in ("python", "diff", "yaml", "json", "sh", "text"), f"Cannot run a {language!r} block."
        if name := file_name(code):
            Path(name).write_text(code, encoding="utf-8")
        getattr(self, language)(code)

    def python(self, code):
        exec(re.sub(r"max_step=\d\d+", "max_step=2", code), self.names)

    def diff(self, code):
        self.python(patched(FILES["train.py"], code))
        assert task.ctx.train_iter == 2

    def yaml(self, code):
        """It is trained, with the README's model and data unless it has its own."""
        Path("block.yaml").write_text(code, encoding="utf-8")
        own, base = load_config("block.yaml"), yaml.safe_load(FILES["config.yaml"])
        has = {"model.path": own.model.path, "data.path": own.data.path or own.data.tasksets or own.env}
        settings = [f"{key}={base[key]}" for key, value in has.items() if not value]
        if "reward_std_filter" in code:  # A random model earns no `numeric`, so the filter would leave nothing.
            Path("varied.py").write_text("def reward(completions):\n    return list(range(len(completions)))\n")
            settings.append("reward=varied.py:reward")
        self.sh(shlex.join(["ding-llm", "train", "block.yaml", *settings]))

    def json(self, code):
        assert load_problems(load_config(), [json.loads(line) for line in code.splitlines()])

    def text(self, code):
        assert not re.search(r"^(ding-llm (demo|train|eval|studio)|make \w+$|import )", code, re.MULTILINE), (
            "Only output may be a text block."
        )

    def sh(self, code):
        for words in filter(None, (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())):
            if Path(words[0]).name == "ding-llm":
                # Nothing that a random model says is right, which the doctor may well object to.
                assert cli.main(words[1:]) in ((0, 1) if words[1] == "doctor" else (0,)), words
            else:
                check_command(words)


def patched(script, diff):
    """Added lines follow the last line that the diff named, or else begin the script."""
    lines = script.splitlines()
    index = 0
    for line in diff.splitlines():
        if line[0] == "+":
            lines.insert(index, line[1:])
        else:
            index = lines.index(line[1:], index)
        if line[0] == "-":
            del lines[index]
        else:
            index += 1
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in manual.read(page)], ids=lambda page: page.name)
def test_examples_run(page, reader):
    assert "```" not in manual.prose(page), "A fence is not closed."
    for language, code in manual.blocks(page):
        reader.follow(language, code)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("bash", "ding-llm demo"),
        ("", "ding-llm demo"),
        ("python", "from ding_llm import nothing"),
        ("diff", "-policy = Policy(cfg)"),
        ("yaml", "train: {step: 1}"),
        ("yaml", "reward: my_reward.py:nothing"),
        ("sh", "ding-llm train config.yaml rollout.engine=vllm vllm.nothing=1"),
        ("sh", "make nothing"),
        ("sh", "make demo DEMO=nothing"),
        ("sh", 'pip install ".[nothing]"'),
        ("sh", "cargo build"),
    ],
)
def test_a_broken_example_is_noticed(language, code, reader):
    with pytest.raises((AssertionError, ImportError, ValueError)):
        reader.follow(language, code)


def test_examples_compute_what_their_pages_say(scripted):
    names = {}
    for name in ("my_reward", "verl_reward", "my_env", "my_workflow", "my_advantage", "my_operator"):
        exec(FILES[f"{name}.py"], names)
    echoes = scripted(lambda prompt: re.findall(r"number: (\d)", prompt)[-1])
    assert playing.play(echoes, 1, env=names["Echo"])[0].reward == 3
    policy = scripted(["3", "\\boxed{4}"])
    rows = playing.play(policy, [Problem("Q", "4", {"answer": "4"})], workflow=names["draft_and_check"])
    Scorer(policy.cfg, [names["closeness"], names["compute_score"]]).score(rows)
    assert rows[0].reward == 3
    assert names["closeness"](["54", "I give up", "900"], [56] * 3) == [0.8, 0, 0]
    group = tiny.experiences((2, 2, 2))
    for reply, reward in zip(group, (0.0, 1.0, 5.0), strict=True):
        reply.reward = reward
    assert [reply.advantages.sum() for reply in names["above_median"](group)[0]] == [-2, 0, 8]
    assert [reply.reward for reply in names["shorter_is_better"](group, cost=0.5)[0]] == [-1, 0, 4]


def test_configs_for_gpus_add_up():
    gpus = []
    for language, code in [*manual.blocks("docs/gpu.md"), *manual.blocks("docs/distributed.md")]:
        if language == "yaml":
            cfg = load_config(yaml.safe_load(code))
            engines = cfg.distributed.collectors + cfg.distributed.evaluator
            gpus.append(engines * cfg.vllm.tensor_parallel_size + cfg.distributed.learners)
    assert gpus == [1, 8, 8, 8, 8, 24]


@EACH_PAGE
def test_a_file_is_the_same_on_every_page_that_shows_it(page):
    for _, code in manual.blocks(page):
        if file_name(code):
            assert code == FILES[file_name(code)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


@EACH_PAGE
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", manual.prose(page)):
        target = page.parent / file if file else page
        if not leads_somewhere(target, anchor):
            broken.append(f"{file}#{anchor}")
    assert broken == []


@EACH_PAGE
def test_keys_and_commands_in_the_text_exist(page):
    keys = all_keys()
    unknown = []
    mappings = [key for key, field in keys.items() if "dict" in repr(field.annotation)]
    sections = {key.partition(".")[0] for key in keys if "." in key}
    foreign = {"buffer.batch_size", *(key.rstrip("_") for row in VERL for key in row.theirs)}
    for span in manual.spans(manual.prose(page)):
        if span.startswith(("make ", "pip ")):
            check_command(shlex.split(span))
        for key in re.findall(rf"(?:^|\s)((?:{'|'.join(sections)})\.[a-z_.]*[a-z])", span):
            known = any(f"{full}.".startswith(f"{key}.") for full in keys) or key.rpartition(".")[0] in mappings
            is_other = key.endswith((".py", ".db", ".md")) or (page.name == "names.md" and key in foreign)
            if not known and not is_other:
                unknown.append(key)
    assert unknown == []


def test_every_page_that_another_file_names_exists():
    files = [*manual.ROOT.glob("*.md"), *manual.ROOT.glob("*.py"), manual.ROOT / "Makefile"]
    for top in ("benchmarks", "demos", "ding_llm", "docs", "middleware", "policies", "tests"):
        files += [path for path in (manual.ROOT / top).rglob("*") if path.suffix in (".py", ".md", ".ipynb", ".sh")]
    named = {
        (file.relative_to(manual.ROOT).as_posix(), path, anchor)
        for file in files
        for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.\w+)#?([\w-]*)", manual.read(file))
    }
    assert any(file.startswith("ding_llm/") for file, _, _ in named)
    assert {(file, path) for file, path, anchor in named if not leads_somewhere(manual.ROOT / path, anchor)} == set()


def test_the_readme_lists_every_page():
    paths = [page.relative_to(manual.ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in manual.read("README.md")] == []


def test_getting_started_lists_every_extra_and_every_demo():
    def listed(heading):
        rows = manual.table_rows(manual.section("docs/getting-started.md", heading))
        return {row[0].strip("`") for row in rows}

    assert listed("Extras") == extras()
    assert listed("Demos") == {path.stem for path in manual.ROOT.glob("demos/*.py") if "__main__" in manual.read(path)}
