"""When freed memory stays in the process, and when it goes back to the system."""

import subprocess
import sys

import pytest

from ding_llm.model.cpu import heap

ROUNDS = """
import psutil, sys
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request

def returns_memory(action):
    blocks = [b"x" * 2**20 for _ in range(100)]
    del blocks
    before = psutil.Process().memory_info().rss
    action()
    return before - psutil.Process().memory_info().rss > 50 * 2**20

settings = {"model.path": sys.argv[1], "model.device": "cpu", "rollout.max_concurrent_samples": 32}
fast, plain = (LLMPolicy(settings | {"model.fast_path": each}).engine for each in (True, False))
for engine, count, large in (fast, 128, True), (fast, 127, False), (fast, 128, True), (plain, 128, False):
    for _ in range(count):
        engine.submit(Request([5, 6, 7], 1))
    returned = []
    while engine.pending():
        returned.append(returns_memory(engine.step))
    assert returned == [large, False, False, large], (count, returned)

for _ in range(128):
    fast.submit(Request([5, 6, 7], 1))
fast.step()
assert returns_memory(fast.close)
"""


@pytest.mark.skipif(not heap._untuned_glibc(), reason="needs glibc with its default settings")
@pytest.mark.slow
def test_freed_memory_goes_back_only_at_the_start_and_end_of_a_large_round(model_dir):
    # A fresh process: after one refused allocation, glibc moves a thread to an arena that frees by other rules.
    subprocess.run([sys.executable, "-c", ROUNDS, model_dir()], check=True, timeout=120)
