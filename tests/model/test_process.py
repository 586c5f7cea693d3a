"""What importing the package and loading a model do to the process."""

import gc
import os
import subprocess
import sys

import pytest
import torch

from ding_llm.model.cpu import onednn_cache
from ding_llm.model.cpu.heap import gc_paused
from ding_llm.model.cpu.onednn_cache import LIMIT_VARIABLES
from ding_llm.model.source import without_progress_bars

IMPORTS = """
import gc, os, sys
import ding_llm.policies

assert gc.isenabled() and not set(sys.argv[1:]) & set(os.environ)
"""
SHAPES = """
import gc, psutil, sys, torch
from ding_llm.model.cpu import linear
from ding_llm.policies import LLMPolicy

linear._amd_has = lambda feature: True  # All products go through oneDNN, as on an AMD with AVX-512.
torch.ones(2000, 2000).exp().sum()  # The user has computed before.
LLMPolicy({"model.path": sys.argv[1], "model.device": "cpu"}).engine
assert gc.isenabled()

def megabytes(counts):
    for rows in counts:
        linear.product(torch.ones(rows, 576), torch.ones(192, 576))
    return psutil.Process().memory_info().rss / 1e6

before = megabytes(range(500, 460, -1))
print(megabytes(range(460, 260, -1)) - before)
"""


def run_python(script, *arguments, **limits):
    environment = {name: value for name, value in os.environ.items() if name not in LIMIT_VARIABLES} | limits
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, timeout=300)


@pytest.mark.slow
def test_importing_sets_no_limit():
    run_python(IMPORTS, *LIMIT_VARIABLES)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
@pytest.mark.slow
def test_new_shapes_do_not_pile_up_kernels(model_dir):
    path = model_dir(vocab_size=300)  # A head so large that the trials at start-up use oneDNN.
    unlimited = dict.fromkeys(LIMIT_VARIABLES, "1024")
    assert 4 * float(run_python(SHAPES, path)) < float(run_python(SHAPES, path, **unlimited))


def test_other_programs_get_only_the_limits_that_the_user_set(monkeypatch):
    ours, users = LIMIT_VARIABLES
    monkeypatch.setattr(os, "environ", {users: "7"})
    monkeypatch.setattr(onednn_cache, "_set_by_us", set())
    onednn_cache.limit_onednn_caches()
    assert os.environ == {ours: "32", users: "7"}
    assert onednn_cache.users_environment() == {users: "7"}


@pytest.mark.parametrize("collecting", [False, True])
def test_garbage_collection_is_left_as_it_was_found(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(KeyError), gc_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_progress_bars_are_hidden_only_inside_the_block(capsys, monkeypatch):
    from transformers.utils import logging

    monkeypatch.setattr(logging, "_tqdm_active", True)
    with without_progress_bars():
        assert list(logging.tqdm(range(2), desc="inside")) == [0, 1]
    list(logging.tqdm(range(2), desc="outside", disable=False))
    shown = capsys.readouterr().err
    assert "outside" in shown and "inside" not in shown
