"""The package's logger, and its console."""

import logging
import re
import sys
import traceback
from collections import Counter
from types import TracebackType

from ding_llm.scrub import scrub

from .kernel import in_kernel

logger = logging.getLogger("ding_llm")

# What a terminal or a browser would hide, drop or obey: controls, overrides of the writing direction, lone surrogates.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """The text with those characters spelled out, as in `\\x1b`. Tabs and line feeds stay."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """What may be printed of any text: no secret, and nothing that a terminal would obey."""
    return visible(scrub(text))


def print_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Prints a traceback as Python does, through `printable`."""
    print(printable("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)


def guard_tracebacks() -> None:
    """Have `print_error` report an exception that ends the program, unless the program has a hook of its own."""
    if getattr(sys.excepthook, "__module__", None) in ("sys", "apport_python_hook"):  # Ubuntu installs the second.
        sys.excepthook = print_error


def _as_plain_text(record: logging.LogRecord) -> bool:
    record.msg, record.args = "%s", (printable(record.getMessage()),)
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
    guard_tracebacks()
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_terminal())


class Reminder:
    """Warns the 1st, 2nd, 4th, 8th ... time, so that a lasting problem stays in view without filling the log."""

    def __init__(self) -> None:
        self._times: Counter[str] = Counter()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Reminder, ()  # A copy counts anew. So a warning does not make the collectors' copies look outdated.

    def warn(self, message: str, *args: object) -> None:
        self._times[message] += 1
        times = self._times[message]
        if times.bit_count() == 1:
            logger.warning(message + ("" if times == 1 else f" ({times} times so far.)"), *args, stacklevel=2)
