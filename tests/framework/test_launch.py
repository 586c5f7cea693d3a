"""What importing the package and loading a model do to a fresh process."""

import gc
import os
import subprocess
import sys

import pytest

from ding_llm.model.cpu import linear
from ding_llm.model.cpu.heap import gc_paused

IMPORTS = """
import gc, sys
del sys.modules["sklearn"]  # As tests/startup blocks it.
from ding_llm.policies import LLMPolicy

LLMPolicy({"model.path": sys.argv[1]}).engine
assert gc.isenabled() and not [name for name in sys.modules if name.startswith("sklearn")]
from transformers.generation.candidate_generator import roc_curve

assert roc_curve([0, 1], [0.2, 0.7])[1].tolist() == [0, 1, 1]
import sklearn.metrics.pairwise
"""
SHAPES = """
import psutil, torch
from ding_llm.model.cpu.linear import product

def megabytes(counts):
    for rows in counts:
        product(torch.ones(rows, 576), torch.ones(192, 576))
    return psutil.Process().memory_info().rss / 1e6

before = megabytes(range(500, 460, -1))
print(megabytes(range(460, 260, -1)) - before)
"""


@pytest.mark.slow
def test_scikit_learn_is_imported_only_when_it_is_used(model_dir):
    subprocess.run([sys.executable, "-c", IMPORTS, model_dir()], check=True, timeout=120)


@pytest.mark.skipif(not linear._amd_has("avx512_f"), reason="only there do all products go through oneDNN")
@pytest.mark.slow
def test_new_shapes_do_not_pile_up_kernels():
    def growth(**limits):
        env = {name: value for name, value in os.environ.items() if name not in linear._LIMITS} | limits
        return float(subprocess.check_output([sys.executable, "-c", SHAPES], env=env, timeout=120))

    assert 4 * growth() < growth(**dict.fromkeys(linear._LIMITS, "1024"))


def test_other_programs_get_only_the_limits_that_the_user_set(monkeypatch):
    monkeypatch.setattr(linear, "_OWN_LIMITS", dict.fromkeys(linear._LIMITS, "32"))
    for name, value in zip(linear._LIMITS, ("32", "7"), strict=True):
        monkeypatch.setenv(name, value)
    assert [linear.users_environment().get(name) for name in linear._LIMITS] == [None, "7"]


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
