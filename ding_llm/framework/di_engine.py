"""DI-engine's module paths, so that its imports work with only the package's name changed."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_STEPS = "ding_llm.middleware"
_STEP_MODULES = """
    wrapper wrapper.step_timer middleware.barrier middleware.ckpt_handler middleware.collector middleware.distributer
    middleware.learner middleware.functional middleware.functional.ctx_helper middleware.functional.data_processor
    middleware.functional.evaluator middleware.functional.logger middleware.functional.termination_checker
    middleware.functional.timer middleware.functional.trainer
"""


def step_named(name: str) -> Any:
    """Looks a public name up in ding_llm.middleware, which is imported only now: the framework does not need it."""
    if not name.startswith("_") and name in (steps := import_module(_STEPS)).__all__:
        return getattr(steps, name)
    raise AttributeError(f"{name!r} is not in {_STEPS}. docs/reference/names.md has its counterpart.")


def add_module_paths(package: str) -> None:
    sys.modules[f"{package}.task"] = sys.modules[f"{package}.parallel"] = sys.modules[package]
    for path in _STEP_MODULES.split():
        module = sys.modules[f"{package}.{path}"] = ModuleType(f"{package}.{path}")
        vars(module)["__getattr__"] = step_named
