"""Opens a user's text file."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ding_llm.errors import InputError, first_line

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
DATA_FILE = "data file"


@contextmanager
def open_text(path: str | Path, what: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """The file as text, with every line ending as a line feed. `what` names the file in errors.

    A byte order mark names the encoding. Without one, it is `encoding`, or else UTF-8.
    """
    file = Path(path).expanduser()
    try:
        opened: Any = gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")  # noqa: SIM115
        with opened:
            raw = opened if opened.seekable() else io.BytesIO(opened.read())  # A pipe can be read only once.
            head = raw.read(4)
            raw.seek(0)
            marked = [name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks)]
            encoding = marked[0] if marked else encoding or "utf-8"
            if encoding == "utf-8" and b"\0" in head:  # Valid UTF-8, but no text.
                raise _not_text(f"{path}, line 1", what, encoding)
            text = io.TextIOWrapper(raw, checked_encoding(encoding))
            try:
                yield text
            except UnicodeError:
                raise _not_text(f"{path}, line {_bad_line(raw, encoding)}", what, encoding) from None
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist. Check the path; it starts from {Path.cwd()}.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the {what} {path}: {cause}. Name a whole, readable file.") from None


def read_text(path: str | Path, what: str) -> str:
    with open_text(path, what) as file:
        return file.read()


def _not_text(where: str, what: str, encoding: str) -> InputError:
    fix = f"Save the {what} as UTF-8"
    if what == DATA_FILE:
        fix += ", or set data.encoding to the one that it has, such as cp1252, cp1251, gbk or utf-16-le"
    return InputError(f"{where}: this is not {encoding.removesuffix('-sig').upper()} text. {fix}.")


def checked_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"data.encoding={encoding} is no encoding. Give Python's name, such as cp1252.") from None
    return encoding


def _bad_line(raw: IO[bytes], encoding: str) -> int:
    """The number of the first line that cannot be decoded."""
    raw.seek(0)
    try:
        raw.read().decode(encoding)
    except UnicodeDecodeError as error:
        return 1 + error.object.count(b"\n", 0, error.start)
    return 1
