"""The fixtures and settings of every process that runs tests."""

import functools
import logging
import os

import playing
import postgres
import pytest
import tiny
import torch

from ding_llm._core.current_run import current_run
from ding_llm._core.log import logger
from ding_llm.framework import task
from ding_llm.policies import LLMPolicy

# Tiny models gain nothing from more threads, and lose much when the cores are busy.
torch.set_num_threads(1)
# peft imports it, and on some CPUs it then warns of an optional kernel.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(current_run, "config", None)
    monkeypatch.setattr(current_run, "folder", None)
    caplog.set_level(logging.INFO, logger.name)
    yield
    task.stop()
    task.finish = False


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """`model_dir(architecture, **config)` is the folder of a tiny random model, which tests must not change."""
    made = {}

    def get(architecture="llama", **config):
        key = repr((architecture, config))
        if key not in made:
            made[key] = tiny.save_model(tmp_path_factory.mktemp("model"), architecture, **config)
        return made[key]

    return get


@pytest.fixture
def make_cfg(model_dir):
    """`make_cfg("key=value", ...)` is the config of a short run of a tiny Llama on the CPU."""

    def make(*overrides):
        return tiny.config(model_dir(), *overrides)

    return make


@pytest.fixture(scope="session")
def postgres_url():
    if not postgres.programs() and not os.environ.get("DING_LLM_REQUIRE_POSTGRES"):
        pytest.skip("needs PostgreSQL's server programs")
    with postgres.server(fsync=False) as url:
        yield url


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """`text_model(template, eos)` is the folder of a tiny model that reads any text."""
    return functools.cache(lambda *how: playing.save_text_model(tmp_path_factory.mktemp("text"), *how))


@pytest.fixture
def scripted(text_model):
    """`scripted(script, "key=value", ...)` is a policy that says what the script says."""

    def make(script, *overrides, template=()):
        sizes = "rollout.max_new_tokens=300", "rollout.samples_per_prompt=1"
        policy = LLMPolicy(tiny.config(text_model(*template), *sizes, *overrides))
        policy.engine = playing.ScriptedEngine(policy.tokenizer, script)
        return policy

    return make
