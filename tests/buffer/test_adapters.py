"""Trinity-RFT's classes are adapters, which a run does without."""

import subprocess
import sys


def test_the_adapters_are_imported_only_when_one_is_asked_for():
    code = (
        "import sys, ding_llm.recipes, ding_llm.middleware, ding_llm.buffer as buffer\n"
        "buffer.experience_buffer({})\n"
        "assert 'ding_llm.buffer.trinity' not in sys.modules and 'StorageConfig' in dir(buffer)\n"
        "assert buffer.StorageConfig.__module__.startswith('ding_llm.buffer.trinity')"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
