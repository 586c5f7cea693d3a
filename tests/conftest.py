import gc
import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Or the idle threads of child processes would spin.
# Ray would let its workers starve beside another test's process.
os.environ.setdefault("RAY_worker_niceness", "0")
_paths = [str(Path(__file__).with_name("startup")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(_paths)))


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """What the imports make lives for good, so the garbage collector need never go through it."""
    gc.disable()
    try:
        # xdist's controller runs no test, and its workers would wait while it imports torch.
        if not session.config.pluginmanager.has_plugin("dsession"):
            session.config.pluginmanager.import_plugin("common")
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
