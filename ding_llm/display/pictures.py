"""A rollout's images, and their places among its tokens."""

from base64 import b64encode
from collections.abc import Mapping
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any

from ding_llm._core import pixels

from .markup import counted, dim

_LONGEST_SIDE = 384


def picture(image: Any) -> str:
    """A small copy, held in the page itself, of an `Image`, a PIL image, or the `Path` that a `Run` gives."""
    try:
        return _tag(pixels.rgb(image)) if pixels.is_pil(image) else _stored_picture(image)
    except Exception:  # Missing or damaged in any way, or not an image. The rest is still worth showing.
        return dim("(an image that cannot be read)")


def image_spans(record: Mapping[str, Any]) -> list[tuple[Any, int, int]]:
    """Each image with its start and stop, of an `Experience`'s fields or a line. Damaged ones are left out."""
    spans = []
    earliest = 0
    for span in record.get("images") or ():
        match span:
            case {"image": image, "start": int(start), "stop": int(stop)} | (image, int(start), int(stop)):
                if earliest <= start < stop <= len(record.get("tokens", ())):
                    spans.append((image, start, stop))
                    earliest = stop
    return spans


def folded(start: int, stop: int) -> str:
    """What is shown in place of an image's tokens."""
    return f"[image, {counted(stop - start, 'token')}]"


@lru_cache(64)
def _stored_picture(image: Any) -> str:
    return _tag(pixels.rgb(pixels.opened(image.read_bytes() if isinstance(image, Path) else image.data)))


def _tag(image: Any) -> str:
    size = f"{image.width}x{image.height} pixels"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = BytesIO()
    image.save(file, "JPEG", quality=85, subsampling=0)
    return f'<img alt="an image" title="{size}" src="data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}">'
