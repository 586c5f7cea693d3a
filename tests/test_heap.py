"""When freed memory stays in the process, and when it goes back to the system."""

import psutil
import pytest

from ding_llm.model import heap
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request

pytestmark = pytest.mark.skipif(not heap._untuned_glibc(), reason="needs glibc with its default settings")
MEGABYTES = 100


def returns_memory(action):
    blocks = [b"x" * 2**20 for _ in range(MEGABYTES)]
    del blocks
    before = psutil.Process().memory_info().rss
    action()
    return before - psutil.Process().memory_info().rss > MEGABYTES * 2**20 / 2


def test_freed_memory_goes_back_only_at_the_start_and_end_of_a_large_round(make_cfg):
    engine = LLMPolicy(make_cfg("model.device=cpu", "rollout.max_concurrent_samples=32")).engine
    for count, large in (128, True), (127, False), (128, True):
        for _ in range(count):
            engine.submit(Request([5, 6, 7], 1))
        returned = []
        while engine.pending():
            returned.append(returns_memory(engine.step))
        assert returned == [large, False, False, large]
