import gc
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Or the idle threads of child processes would spin.
# Inductor would try each of the CPU's instruction sets in a process of its own.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Ray would let its workers starve beside another test's process.
os.environ.setdefault("RAY_worker_niceness", "0")
_paths = [str(Path(__file__).with_name("startup")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(_paths)))


def pytest_sessionstart(session):
    # xdist's controller runs no test, and its workers would wait while it imports torch.
    if not session.config.pluginmanager.has_plugin("dsession"):
        with _imports():
            import torch

            if not torch.cuda.is_available():  # Triton reads this when it is imported.
                os.environ["TRITON_INTERPRET"] = "1"
            session.config.pluginmanager.import_plugin("common")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with _imports():
        return (yield)


@contextmanager
def _imports():
    """What they make lives for good, so the garbage collector need never go through it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
