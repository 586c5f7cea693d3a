"""Reads a user's text file, however their editor or spreadsheet saved it."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import InputError, first_line
from .log import logger

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_CHUNK = 1 << 20
# Western text in Windows-1252 has none of these: unassigned bytes, long runs of accents, or a UTF-8 sequence.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x80-\xff]{6}|[\xc2\xc3\xd0\xd1][\x80-\xbf]|"
    rb"\xe2[\x80-\x9f][\x80-\xbf]|\xf0\x9f|(?:[\xe0-\xef][\x80-\xbf]{2}){2}"
)


@contextmanager
def open_text(path: str | Path, what: str) -> Iterator[IO[str]]:
    """The file as text, with every line ending as a line feed. `what` names the file in errors."""
    file = Path(path).expanduser()
    try:
        opened: Any = gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")  # noqa: SIM115
        with opened:
            raw = opened if opened.seekable() else io.BytesIO(opened.read())  # A pipe can be read only once.
            encoding = _encoding(raw, path, what)
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding)
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist. Check the path; it starts from {Path.cwd()}.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the {what} {path}: {cause}. Name a whole, readable file.") from None


def read_text(path: str | Path, what: str) -> str:
    with open_text(path, what) as file:
        return file.read()


def _encoding(raw: IO[bytes], path: str | Path, what: str) -> str:
    head = raw.read(64)
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    for name, zeros, others in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if not marked and 2 * zeros.count(0) > len(zeros) > 0 == others.count(0):
            marked = name
    raw.seek(0)
    decoder, line = codecs.getincrementaldecoder(marked or "utf-8")(), 1
    try:
        while chunk := raw.read(_CHUNK):
            text = decoder.decode(chunk)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(f"{path}, line {line}: NUL bytes, so this is not text. Save the {what} as UTF-8.")
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raw.seek(0)
        if marked or any(b"\0" in each or _NOT_WESTERN.search(each) for each in iter(lambda: raw.read(_CHUNK), b"")):
            expected = marked.removesuffix("-sig").upper() if marked else "UTF-8 text, nor Windows-1252 throughout"
            raise InputError(f"{path}, line {line}: this is not {expected}. Save the {what} as UTF-8.") from None
        logger.warning("%s, line %d is not UTF-8, so the file is read as Windows-1252.", path, line)
        return "cp1252"
    return marked or "utf-8"
