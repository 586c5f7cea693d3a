"""Images, and their places among a sequence's tokens."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ding_llm.errors import InputError, first_line

from . import pixels

MAX_BYTES = 64 << 20

_in_memory: "WeakValueDictionary[str, Image]" = WeakValueDictionary()


class Image:
    """An image file's content, in memory or on disk. It never changes, and two are equal if their digests are.

    One on disk is first read when something is asked of it, and its bytes are not kept. A pickled one has its bytes.
    """

    __slots__ = ("__weakref__", "_digest", "_size", "_source", "where")

    def __init__(self, source: bytes | Path, where: str = "An image", digest: str | None = None) -> None:
        self._source = source
        self._digest = digest
        self._size: tuple[int, int] | None = None
        self.where = where
        """Its place in words, for messages."""

    @classmethod
    def of(cls, data: bytes, where: str = "An image") -> "Image":
        """The image with these bytes, which a process holds only once however often they arrive."""
        _check_length(len(data), where)
        digest = hashlib.sha256(data).hexdigest()
        return _in_memory.setdefault(digest, cls(data, where, digest))

    @classmethod
    def at(cls, path: Path, where: str, digest: str | None = None) -> "Image":
        """The image in a file. With a `digest`, other content is refused."""
        return cls(path.absolute(), f"{where}: the image {path}", digest)

    @property
    def data(self) -> bytes:
        if isinstance(self._source, bytes):
            return self._source
        try:
            _check_length(self._source.stat().st_size, self.where)
            data = self._source.read_bytes()
        except OSError as error:
            raise InputError(f"{self.where} cannot be read: {error.strerror}. Put the file back.") from None
        digest = hashlib.sha256(data).hexdigest()
        if self._digest not in (None, digest):
            raise InputError(f"{self.where} has changed since it was first read. Restore it, or begin a new run.")
        self._digest = digest
        return data

    @property
    def digest(self) -> str:
        """The SHA-256 of the file, in hex."""
        if self._digest is None:
            self.check()
        assert self._digest is not None
        return self._digest

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of what `open` gives."""
        return self._size or self.check()

    def check(self) -> tuple[int, int]:
        """Refuse a file that is no whole still image within the limits. Returns its size."""
        self._size = self._size or self._decoded(pixels.checked_size)
        return self._size

    def open(self) -> Any:
        """The pixels as a viewer shows them: a PIL image in RGB, upright, on white."""
        self.check()
        return self._decoded(pixels.rgb)

    def _decoded(self, decode: Callable[[bytes], Any]) -> Any:
        data = self.data
        try:
            return decode(data)
        except pixels.Unusable as reason:
            raise InputError(f"{self.where} {reason}") from None
        except Exception as error:  # Each of Pillow's decoders raises its own kinds.
            raise InputError(f"{self.where} is damaged: {first_line(error)} Save it again.") from None

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Image) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Image({self._source})" if isinstance(self._source, Path) else f"Image({self.digest[:12]})"

    def __reduce__(self) -> Any:
        return Image.of, (self.data, self.where)

    def __deepcopy__(self, memo: Any) -> "Image":
        return self

    def __copy__(self) -> "Image":
        return self


def _check_length(length: int, where: str) -> None:
    if length > MAX_BYTES:
        raise InputError(f"{where} has {length >> 20} MiB, and the limit is {MAX_BYTES >> 20} MiB. Scale it down.")


class ImageSpan(NamedTuple):
    """Where an image stands in a sequence: from its first placeholder token to just after its last.

    Other tokens in between, such as those that name a tile, stay text.
    """

    image: Image
    start: int
    stop: int
