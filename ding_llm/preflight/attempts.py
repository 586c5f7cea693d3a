"""Turns what a part of a run raises or logs into findings."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ding_llm._core.dry_run import DryRunStop
from ding_llm._core.log import logger
from ding_llm.config.checks import Finding
from ding_llm.config.schema import all_keys
from ding_llm.errors import InputError, first_line
from ding_llm.scrub import scrub


def refusal(key: str | None, action: Callable[..., Any], *args: Any, of_machine: bool = False) -> list[Finding]:
    """Call `action`, and return the finding at `key` if it refuses its input, or else none."""
    try:
        action(*args)
    except DryRunStop:
        pass
    except InputError as error:
        lacks_something = isinstance(error.__cause__, ImportError) or bool(_LACKS.search(str(error)))
        return [Finding(str(error), key, of_machine=of_machine or lacks_something)]
    except (OSError, ValueError, RuntimeError) as error:  # As for a path that the system cannot hold or expand.
        return [Finding(scrub(f"{key or 'A setting'} cannot be used: {first_line(error)}"), key)]
    return []


# How the parts say that a package or a program is missing.
_LACKS = re.compile(r"pip install|no (such )?program")


def key_in(text: str) -> str | None:
    """The first dotted config key that a message names."""
    keys = all_keys()
    return next((word for word in re.findall(r"\w+(?:\.\w+)+", text) if word in keys), None)


@contextmanager
def collected_warnings() -> Iterator[list[Finding]]:
    """Take this thread's messages out of the log, and list the warnings. Each tab of the studio has its own thread."""
    warnings: list[Finding] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        if record.levelno >= logging.WARNING:
            warnings.append(Finding(record.getMessage(), blocks=False))
        return False

    logger.addFilter(collect)
    try:
        yield warnings
    finally:
        logger.removeFilter(collect)
