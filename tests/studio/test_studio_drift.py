"""Random configs from the form go through the real start-up of `train`, which must not refuse what the form accepts."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest
import tiny

from ding_llm import InputError, preflight, recipes
from ding_llm._core.dry_run import dry_run
from ding_llm.cluster import connection
from ding_llm.config import load_config
from ding_llm.framework import task
from ding_llm.model.source import ModelSource, model_source
from ding_llm.policies.presets import PRESETS
from ding_llm.studio.config_checks import check
from ding_llm.studio.config_draft import Draft
from ding_llm.studio.config_editor import Editor
from ding_llm.studio.config_fields import settings

OWN_CODE = '''
from ding_llm.envs import GuessNumber as Game
def score(completions): return [0.0] * len(completions)
def loss(logprob, advantages, action_mask): ...
def solve(run): ...
def add(a: int) -> int:
    """Adds one."""
async def play(episode): ...
'''
# By the end of a key: what a user might type beside the choices and the words in its description, right and wrong.
TEXTS = {
    "model.path": ["MODEL"],
    "critic.path": ["MODEL"],
    "teacher_path": ["MODEL"],
    "buffer.path": ["sqlite:///buffer.db", "buffer.db", "copy.jsonl", "mysql://db/x", "sqlite:///:memory:"],
    "input_save_path": ["in.jsonl", "in.txt", "sqlite:///in.db"],
    "rollouts_path": ["old", "old.db"],
    "path": ["rows.jsonl", "held.jsonl", "held.jsonl", "rows.zip", "https://host/rows.jsonl"],
    "buffer.name": ["table", "no table"],
    "split": ["[:4]", "test", "train[4"],
    "encoding": ["utf-8", "utf-9"],
    "feature_keys": ["weak", "weak, strong"],
    "prompt_key": ["prompt"],
    "answer_key": ["answer"],
    "workflow_key": ["how"],
    "reward": ["own.py:score", "absent.py:score", "own.py"],
    "reward.name": ["own.py:score"],
    "loss": ["own.py:loss"],
    "env": ["ding_llm/GuessNumber-v0", "ding_llm/RunningTotal-v0", "own.py:Game", "Nowhere-v0", "http://host"],
    "tools": ["[own.py:add]", "[add]", "[{name: add}]", "[{mcp: {}}]"],
    "agent": ["own.py:solve", "solve"],
    "agent_command": ["[sh]", "[no-such-program]"],
    "workflow": ["own.py:play"],
    "workflows": ["a: {env: ding_llm/GuessNumber-v0}", "a: {workflow: tools}"],
    "address": ["auto", "nowhere"],
    "betas": ["[0.8, 0.9]"],
    "stop": ["[a]"],
    "priority_weights": ["quality: 1", "beauty: 1"],
    "_args": ["clip_range: 0.1", "beta: 0.2", "decay: 1", "tau: 1", "lamb: 2", "high: 9", "nonsense: 1"],
    ".args": ["threshold: 1", "span_tokens: 8", "span_tokens: 0", "pattern: '('", "path: MODEL", "nonsense: 1"],
    "_kwargs": ["{}"],
}
NUMBERS = ["0", "1", "1", "2", "2", "4", "0.5", "300"]
# Keys that belong together are drawn together, or their combinations would be too rare.
FAMILIES = [
    "",
    "algorithm",
    "train",
    "data",
    "buffer",
    "eval",
    "distributed lora model",
    "reward env tools agent workflow",
]
# A mistake for each of the checks that random typing may never run into.
RARE_MISTAKES = [
    {"distributed.learners": 2, "model.frozen_dtype": "nf4"},
    {"distributed.max_staleness": 1},
    {"data.selector": "offline_easy2hard"},
    {"eval.path": "held.jsonl", "eval.samples_per_prompt": 0, "eval.greedy": False},
    {"data.path": None, "data.rollouts_path": "old", "reward": "numerc"},
]
# Refusals that took the model, the rows or running the user's code to find.
NEEDS_MODEL_OR_DATA = re.compile(
    r"(rows|held)\.jsonl(, line \d+| has no column|: cannot tell)|different problems from 8|Every prompt is longer"
    r"|has no vision tower|this model's reasoning|MODEL has several outputs|held out"
    r"|'own\.py:\w+' has no argument"
)


class ReachedTheWeights(Exception):
    pass


@pytest.fixture
def start_up(model_dir, monkeypatch):
    """`start_up(text)` trains a config up to where it would load weights, or start Ray or Data-Juicer."""
    row = {"chosen": "1", "rejected": "2", "weak": 0.2, "strong": 0.8, "how": ""}
    rows = [problem | row for problem in tiny.rows(12)]
    tiny.write_jsonl("rows.jsonl", rows[:8])
    tiny.write_jsonl("held.jsonl", rows[8:])
    Path("own.py").write_text(OWN_CODE)
    Path("MODEL").symlink_to(model_dir())
    recipes.train(tiny.config("MODEL", "data.path=rows.jsonl", "train.steps=1", "out=old"))
    source = model_source(load_config({"model.path": "MODEL"}))  # While it lives, the runs share its tokenizer.

    def stop(*args, **kwargs):
        raise ReachedTheWeights

    monkeypatch.setattr(ModelSource, "load_weights", stop)
    monkeypatch.setattr(connection, "_connected", stop)
    monkeypatch.setattr("ding_llm.buffer.data_juicer.ChildProcess", stop)
    monkeypatch.setattr("ding_llm.middleware.wandb_logger", lambda: lambda ctx: None)  # It would ask for a login.
    runs = iter(range(10**6))

    def start(text):
        Path("saved.yaml").write_text(text)
        cfg = load_config("saved.yaml")
        try:
            recipes.train(cfg.replace({"out": f"runs/{next(runs)}"}) if cfg.out == "run" else cfg)
        except ReachedTheWeights:
            return None
        except InputError as error:
            return str(error)
        finally:
            task.stop()
        raise AssertionError(f"This ended without loading a model:\n{text}")

    yield start
    del source


def _typed(setting, rng):
    if setting.kind == "flag":
        return not setting.default
    if setting.kind == "number":
        return rng.choice(NUMBERS)
    texts = next((texts for suffix, texts in TEXTS.items() if setting.key.endswith(suffix)), [])
    names = [] if setting.name == "env" else setting.choices()
    if not (texts or names):
        names = re.findall(r"`(\w+)`", setting.meaning) or ["answer"]
    return rng.choice([*texts, *names * 2, *([f"{names[0]}x"] if names else [])])


def _edits(setting, place, rng):
    if not setting.parts or (setting.kind == "reward" and rng.random() < 0.5):
        yield "set", place, _typed(setting, rng)
        return
    yield "add", place, None
    if setting.kind == "entries" and rng.random() < 0.4:
        yield "add", place, None
    names = {part.name: part for part in setting.parts}
    for index in (0, 1):
        first = names[rng.choice(["path", "path", "env"])] if "path" in names else names["name"]
        for part in dict.fromkeys([first.name, rng.choice(list(names))]):
            yield from _edits(names[part], f"{place}.{index}.{part}", rng)


def _random_draft(rng):
    """What comes of typing into a few random fields of those that the form shows."""
    editor = Editor()
    typed = [("set", "model.path", "MODEL"), ("set", "data.path", "rows.jsonl"), ("set", "out", "run")]
    if rng.random() < 0.4:
        typed.append(("set", "algorithm.name", _typed(settings()["algorithm.name"], rng)))
    prefixes = tuple(rng.choice(FAMILIES).split()) or ""
    keys = [key for key in settings() if key.startswith(prefixes) and key != "out"]
    for key in rng.sample(keys, rng.randint(1, 4)):
        typed += _edits(settings()[key], key, rng)
    for number, (action, place, value) in enumerate(typed, 1):
        editor.apply([{"number": number, "action": action, "place": place, "value": value}])
    return editor.draft.resolve()


def _is_accepted(resolved):
    return not any(finding.blocks for finding in check(resolved))


def _is_drift(refusal):
    return refusal is not None and not NEEDS_MODEL_OR_DATA.search(refusal)


def _objects(one_check, resolved):
    with dry_run():
        return any(finding.blocks for finding in one_check(preflight.stand_in_configs(resolved.cfg)[0]))


@pytest.mark.slow
def test_train_starts_whatever_the_form_accepts(start_up, monkeypatch):
    rng = random.Random(0)
    outcomes, drifted, refused = Counter(), [], []
    for _ in range(500):
        resolved = _random_draft(rng)
        if not _is_accepted(resolved):
            outcomes["refused"] += 1
            refused.append(resolved)
            continue
        refusal = start_up(resolved.as_yaml())
        outcomes["started" if refusal is None else "needed the model or the data"] += 1
        if _is_drift(refusal):
            drifted.append(f"{refusal}\n{resolved.as_yaml()}")
    assert not drifted, "\n".join(drifted)
    assert outcomes["started"] >= 200
    assert outcomes["refused"] >= 150

    # Without any one of the shared checks, the form accepts a config that `train` then refuses.
    candidates = [one for one in refused if not one.invalid and one.cfg.algorithm.name in PRESETS]
    base = {"model.path": "MODEL", "data.path": "rows.jsonl", "out": "run"}
    candidates += [Draft(base | mistake).resolve() for mistake in RARE_MISTAKES]
    all_checks = preflight.CHECKS
    for removed in all_checks:
        monkeypatch.setattr(preflight, "CHECKS", [other for other in all_checks if other is not removed])
        slipped = (one for one in candidates if _objects(removed, one) and _is_accepted(one))
        assert any(_is_drift(start_up(one.as_yaml())) for one in slipped), removed.__name__
