"""Images, and their places among a sequence's tokens."""

import hashlib
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Image:
    """An image file's content. Two are equal if their digests are."""

    digest: str
    """The SHA-256 of the file, in hex."""
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).hexdigest(), data)

    def open(self) -> Any:
        """The pixels, as a PIL image in RGB."""
        import PIL.Image

        return PIL.Image.open(BytesIO(self.data)).convert("RGB")


class ImageSpan(NamedTuple):
    """Where an image stands in a sequence: from its first placeholder token to just after its last.

    Other tokens in between, such as those that name a tile, stay text.
    """

    image: Image
    start: int
    stop: int
