"""A chat on the standard streams. Replies go to the output, and all else to the error stream."""

import os
import sys
from contextlib import suppress

from ding_llm._core.log import printable, visible
from ding_llm.errors import InputError

from .chat import Chat

_NEW = "/new"
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_HELP = f"End a line with \\ to go on in the next. {_NEW} starts over, Ctrl-C stops a reply, and Ctrl-D leaves."


def converse(chat: Chat) -> None:
    """Answer each line of the input, until it ends. If it is no terminal, an error or Ctrl-C ends the chat too."""
    is_interactive = sys.stdin.isatty()
    for note in chat.notes:
        tell(note)
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # It gives `input` line editing and a history.
        tell(_HELP)
    while (message := _read_message(is_interactive)) is not None:
        if message.strip() == _NEW:
            chat.reset()
        elif message.strip():
            try:
                _answer(chat, message)
            except (InputError, KeyboardInterrupt) as error:
                if not is_interactive:
                    raise
                tell(str(error) or "Stopped. The model will not see this turn.")


def tell(note: str) -> None:
    print(printable(f"[{note}]"), file=sys.stderr, flush=True)


def _read_message(is_interactive: bool) -> str | None:
    """The next line, and those that a final backslash joins to it. None at the end of the input."""
    shows_prompt = is_interactive and sys.stdout.isatty()
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if shows_prompt else "").removesuffix("\r")
        except EOFError:
            if shows_prompt:
                print()
            return "\n".join(lines) if lines else None
        except UnicodeDecodeError:
            raise InputError(f"The input is not {sys.stdin.encoding} text. Convert it.") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)


def _answer(chat: Chat, message: str) -> None:
    printer = _ReplyPrinter()
    try:
        answer = chat.answer(message, printer.grow)
        printer.finish(answer.text)
    finally:
        printer.end_line()
    for note in answer.notes:
        tell(note)


class _ReplyPrinter:
    """Prints a reply one token behind, as the next token may change how the last one reads."""

    def __init__(self) -> None:
        self._latest = ""
        self._printed = ""

    def grow(self, text: str) -> None:
        settled = os.path.commonprefix([self._latest, text]).rstrip(_PART_OF_A_CHARACTER)  # noqa: RUF071
        self._latest = text
        if settled.startswith(self._printed):
            self._print(settled)

    def finish(self, text: str) -> None:
        if not text.startswith(self._printed):  # Its start reads otherwise in the end, so it is printed anew.
            self.end_line()
        self._print(text)
        print(flush=True)
        self._printed = ""

    def end_line(self) -> None:
        """Close the line of a reply that was broken off."""
        if self._printed:
            print(flush=True)
        self._printed = ""

    def _print(self, text: str) -> None:
        print(visible(text[len(self._printed) :]), end="", flush=True)
        self._printed = text
