"""Images, and their places among a sequence's tokens."""

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ding_llm._core import pixels
from ding_llm._core.image_refs import replaced
from ding_llm.errors import InputError, first_line

MAX_BYTES = 64 << 20
_MAGIC = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)|(?P<bmp>BM....\0\0\0\0)"
    rb"|(?P<tiff>II\*\0|MM\0\*)",
    re.DOTALL,
)

_in_memory: "WeakValueDictionary[str, Image]" = WeakValueDictionary()


class Image:
    """An image file's content, in memory or on disk. It never changes, and two are equal if their digests are.

    One on disk is first read when something is asked of it, and its bytes are not kept. A pickled one has its bytes.
    """

    __slots__ = ("__weakref__", "_digest", "_size", "_source", "_suffix", "where")

    def __init__(self, source: bytes | str, where: str, digest: str | None) -> None:
        """Use `of`, `of_pil` or `at`."""
        self._source = source
        self._digest = digest
        self._size: tuple[int, int] | None = None
        self._suffix: str | None = None
        self.where = where
        """Its place in words, for messages."""

    @classmethod
    def of(cls, data: bytes, where: str = "An image") -> "Image":
        """The image with these bytes, which a process holds only once however often they arrive."""
        _check_length(len(data), where)
        digest = hashlib.sha256(data).hexdigest()
        image = _in_memory.setdefault(digest, cls(data, where, digest))
        image.where = where
        return image

    @classmethod
    def of_pil(cls, image: Any, where: str = "An image") -> "Image":
        """A PIL image as it is now."""
        is_unread = bool(getattr(image, "tile", None))  # It is then unchanged too.
        if is_unread and os.path.isfile(getattr(image, "filename", "")):
            return cls.at(os.fsdecode(image.filename), where)
        with _decoding(where):
            return cls.of(pixels.png(image), where)

    @classmethod
    def at(cls, path: str | Path, where: str = "An image", digest: str | None = None) -> "Image":
        """The image in a file. With a `digest`, other content is refused."""
        return cls(os.path.join(os.getcwd(), path), f"{where} ({path})", digest)

    @property
    def data(self) -> bytes:
        if isinstance(self._source, bytes):
            return self._source
        self.check_file()
        with self._reading():
            data = Path(self._source).read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        if self._digest not in (None, digest):
            raise InputError(f"{self.where} has changed since it was first read. Restore it, or begin a new run.")
        self._digest = digest
        return data

    @property
    def digest(self) -> str:
        """The SHA-256 of the file, in hex."""
        if self._digest is None:
            self._inspect()
        assert self._digest is not None
        return self._digest

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of what `open` gives."""
        return self._size or self._inspect()

    @property
    def file_name(self) -> str:
        """The digest, with the suffix of its format."""
        if self._suffix is None:
            self._suffix = suffix_of(self.data)
        return self.digest + self._suffix

    def open(self) -> Any:
        """The pixels as a viewer shows them: a PIL image in RGB, upright, on white."""
        data = self.data
        with _decoding(self.where):
            return pixels.rgb(pixels.opened(data))

    def in_memory(self) -> "Image":
        """The image with its bytes, so that its file may change or go."""
        return self if isinstance(self._source, bytes) else Image.of(self.data, self.where)

    def check_file(self) -> None:
        """Refuse a file that is missing or too long, without reading it."""
        if isinstance(self._source, str):
            with self._reading():
                status = os.stat(self._source)
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{self.where} is not a file. Name the image's file.")
            _check_length(status.st_size, self.where)

    def _inspect(self) -> tuple[int, int]:
        data = self.data
        with _decoding(self.where):
            self._size = pixels.checked_size(data)
        return self._size

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"{self.where:.400} cannot be read: {cause}. A relative path starts from the folder of the data file, "
                "and base64 needs the prefix data:image/png;base64,"
            ) from None

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Image) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Image({self._source})" if isinstance(self._source, str) else f"Image({self.digest[:12]})"

    def __reduce__(self) -> Any:
        if isinstance(self._source, str):  # By way of the one in memory, so that equal ones are written once.
            return copy, (Image.of(self.data, self.where),)
        return _unpickled, (self._source, self.where)

    def __deepcopy__(self, memo: Any) -> "Image":
        return self

    def __copy__(self) -> "Image":
        return self


class ImageSpan(NamedTuple):
    """Where an image stands in a sequence: from its first placeholder token to just after its last.

    Other tokens in between, such as those that name a tile, stay text.
    """

    image: Image
    start: int
    stop: int


def is_image(value: Any) -> bool:
    """Whether it is an `Image` or a PIL image."""
    return isinstance(value, Image) or pixels.is_pil(value)


def suffix_of(data: bytes) -> str:
    """Such as ".png", by a file's first bytes; empty unless they are those of a usual format."""
    return f".{match.lastgroup}" if (match := _MAGIC.match(data)) else ""


def as_pil(value: Any) -> Any:
    """Nested lists and dicts as users' code gets them, with a PIL image for each `Image`. Equal ones share one."""
    open_once = cache(Image.open)
    return replaced(value, lambda item: open_once(item) if isinstance(item, Image) else item)


def digests_in(value: Any) -> str:
    """Those of all images in nested lists and dicts, as one text."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return "".join(map(digests_in, value))
    return value.digest if isinstance(value, Image) else ""


def _unpickled(data: bytes, where: str) -> Image:
    """A plain function, as cloudpickle would send a class method by value."""
    return Image.of(data, where)


def _check_length(length: int, where: str) -> None:
    if length > MAX_BYTES:
        raise InputError(f"{where} has more than {MAX_BYTES >> 20} MiB, which is the limit. Scale it down.")


@contextmanager
def _decoding(where: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except pixels.Unusable as reason:
        raise InputError(f"{where} {reason}") from None
    except Exception as error:  # Each of Pillow's decoders raises its own kinds.
        raise InputError(f"{where} is damaged ({first_line(error)}). Save it again.") from None
