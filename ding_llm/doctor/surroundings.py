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


def redirect(cfg: Config, scratch: str) -> None:
    """Whatever the run would write goes to `scratch`. The checks then see the same kinds of settings."""
    cfg.out, cfg.resume, buffer = scratch, False, cfg.buffer
    if buffer.path:
        buffer.path = f"sqlite:///{scratch}/buffer.db" if "://" in buffer.path else f"{scratch}/buffer.jsonl"
    if buffer.input_save_path:
        buffer.input_save_path = f"{scratch}/input.jsonl"


@contextmanager
def heard_warnings() -> Iterator[list[str]]:
    """They go into the report, in place of the console."""
    heard: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            heard.append(record.getMessage())

    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [Listener()], False
    logger.setLevel(logging.WARNING)
    try:
        yield heard
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])


@contextmanager
def sigterm_unwinds() -> Iterator[None]:
    """SIGTERM cleans up as Ctrl-C does. It travels as that too, as an exit would count as a reward's failure."""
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
