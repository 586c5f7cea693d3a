"""Checkpoints on a small file system of the test's own, which really fills up."""

import os
import subprocess
import sys
from pathlib import Path

import kills
import pytest

pytestmark = pytest.mark.faults

# The reward takes all but a little room in step 4, so that the logs still fit and the checkpoint does not.
SCRIPT = """
import os, pathlib, shutil, sys
import kills
from ding_llm.cli import main

words = [*kills.arguments("ppo", sys.argv[1]), "reward=../mine.py:greedy"]
assert main([*words, "out=whole"]) == 0
words.append("out=disk/run")
for spare in (40_000, 0):
    os.environ["SPARE"] = str(spare)
    assert main(words) == 1
    assert sorted(os.listdir("disk/run/checkpoints")) == ["eval", "iteration_6"]
    os.remove("disk/filler")
del os.environ["SPARE"]
assert main(words) == 0
assert kills.outcome(pathlib.Path("disk/run")) == kills.outcome(pathlib.Path("whole"))
"""
REWARD = """
def greedy(completions, trainer_state):
    import os, shutil
    if "SPARE" in os.environ and trainer_state.global_step == 6 and len(completions) == 6:
        with open("disk/filler", "wb") as file:
            file.write(bytes(shutil.disk_usage("disk").free - int(os.environ["SPARE"])))
    return mixed(completions)
"""


def test_a_full_disk_costs_no_checkpoint(model_dir):
    kills.write_inputs(Path.cwd())
    with open("mine.py", "a") as file:
        file.write(REWARD)
    Path("here/disk").mkdir(parents=True)
    os.chdir("here")
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none disk && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("needs to mount a file system in a namespace of its own")
    paths = os.pathsep.join(filter(None, [str(Path(kills.__file__).parent), os.environ.get("PYTHONPATH")]))
    command = [*mounted, sys.executable, "-c", SCRIPT, model_dir()]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stderr
    assert "Could not save" in result.stderr and result.stderr.count("No space left on device") == 2
