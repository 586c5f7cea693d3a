"""The errors that users see without a traceback, and helpers that word them."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from typing import Any

from ding_llm.scrub import scrub

__all__ = ["InputError"]

_EXTRAS = (
    "agents",
    "data-juicer",
    "envs",
    "math",
    "mcp",
    "nf4",
    "notebook",
    "openenv",
    "postgres",
    "ray",
    "studio",
    "triton",
    "vllm",
    "wandb",
)


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the CLI prints it without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(scrub(message))


class RunError(RuntimeError):
    """The run has failed for a reason that the message explains. The CLI prints it without a traceback."""


class SaveError(OSError):
    """A checkpoint could not be written."""


class Terminated(SystemExit):
    """SIGTERM has ended the run, which saved itself first."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or torch ran out of memory. It goes by names, so that torch need not be imported."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the nearest right one, or lists them all."""
    names = list(choices)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    """The value, if it is among the choices. `name` says what it is, for the error."""
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")
    return value


def positive(name: str, value: float) -> float:
    if not value > 0:
        raise InputError(f"{name} must be above 0.")
    return value


def fraction(name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be between 0 and 1.")
    return value


def as_pair(result: Any, who: str, shape: str) -> tuple[Any, Any]:
    """What a user's function returned, which must be two things."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise InputError(f"{who} must return ({shape}), not a {type(result).__name__}.")
    return result


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def install_command(extra: str) -> str:
    """How to install an extra. It names the extra's own packages, as PyPI has no ding-llm."""
    from importlib import metadata

    in_checkout = f'pip install ".[{extra}]"'
    try:
        lines = [requirement.partition(";") for requirement in metadata.requires("ding-llm") or ()]
    except metadata.PackageNotFoundError:
        lines = []
    packages = " ".join(f'"{package.strip()}"' for package, _, marker in lines if marker.endswith(f'"{extra}"'))
    return f"pip install {packages} (in a checkout: {in_checkout})" if packages else f"{in_checkout} in the checkout"


def import_extra(module: str, package: str, needed_by: str) -> Any:
    """Import an optional module, or say how to install it. `package` is one of our extras, or a name on PyPI."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = install_command(package) if package in _EXTRAS else f"pip install {package}"
        raise InputError(f"{needed_by} cannot import {module} ({error}). Run: {command}") from error
