"""Keeps a trial apart from the user's files, console and process."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import Terminated


def redirected(cfg: Config, scratch: str) -> Config:
    """A copy that writes only to `scratch`. Its stores are of the same kinds, so that the same checks apply."""
    changes: dict[str, Any] = {"out": scratch, "resume": False}
    if cfg.buffer.path:
        is_url = "://" in cfg.buffer.path
        changes["buffer.path"] = f"sqlite:///{scratch}/buffer.db" if is_url else f"{scratch}/buffer.jsonl"
    if cfg.buffer.input_save_path:
        changes["buffer.input_save_path"] = f"{scratch}/input.jsonl"
    return cfg.replace(changes)


@contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Collect the engine's warnings for the report, and keep its log off the console."""
    messages: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers = [Listener()]
    logger.propagate = False
    logger.setLevel(logging.WARNING)
    try:
        yield messages
    finally:
        logger.handlers = handlers
        logger.propagate = propagate
        logger.setLevel(level)


@contextmanager
def sigterm_unwinds() -> Iterator[None]:
    """Have SIGTERM clean up as Ctrl-C does.

    It unwinds as a `KeyboardInterrupt`, since a `SystemExit` within a reward would count as that reward's failure.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []

    def interrupt(number: int, frame: Any) -> None:
        received.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            raise Terminated(128 + signal.SIGTERM) from None
