"""The package's logger, and its console."""

import logging
import sys
from collections import Counter

from .notebook import in_kernel

logger = logging.getLogger("ding_llm")


def _as_plain_text(record: logging.LogRecord) -> bool:
    # ditk's handlers read rich markup, which would swallow `x[i]` and raise on `[/INST]`.
    record.markup = False
    return True


logger.addFilter(_as_plain_text)


def _terminal() -> logging.Handler:
    # Imported here, as reading a config must not wait for them.
    from ditk.logging import LoggingTerminalHandler
    from tqdm import tqdm

    class Terminal(LoggingTerminalHandler):
        def emit(self, record: logging.LogRecord) -> None:
            if sys.stderr.isatty():
                with tqdm.external_write_mode():
                    super().emit(record)
            else:  # In a file, one line per message is easier to search than rich's columns.
                calm = in_kernel() and record.levelno < logging.WARNING  # Jupyter shows stderr in red.
                print(f"{record.levelname} {record.getMessage()}", file=sys.stdout if calm else sys.stderr, flush=True)

    handler: logging.Handler = Terminal()
    return handler


def show_logs() -> None:
    """Print the package's messages from INFO up, unless the program has set logging up itself."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_terminal())


class Reminder:
    """Warns the 1st, 2nd, 4th, 8th ... time, so that a lasting problem stays in view without filling the log."""

    def __init__(self) -> None:
        self._times: Counter[str] = Counter()

    def warn(self, message: str, *args: object) -> None:
        self._times[message] += 1
        times = self._times[message]
        if times.bit_count() == 1:
            logger.warning(message + ("" if times == 1 else f" ({times} times so far.)"), *args, stacklevel=2)
