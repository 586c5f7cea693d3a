"""Reads a user's text file, however their editor saved it."""

import codecs
from pathlib import Path

from .errors import InputError

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: str | Path, what: str) -> str:
    """The file's text, with every line ending as a line feed. `what` names the file in errors."""
    try:
        raw = Path(path).expanduser().read_bytes()
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist. Check the path; it starts from {Path.cwd()}.") from None
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Name a readable file.") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the {what} as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, so it is binary or unmarked UTF-16. Save the {what} as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
