"""Gives each image's placeholder tokens an id of their own, its mark.

All images have the same placeholder. With marks, prefix trees and caches tell sequences apart by their ids alone.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from ding_llm.data.images import Image, ImageSpan

# By mark and identity, as one of two equal images may outlive the other.
_images: WeakValueDictionary[tuple[int, int], Image] = WeakValueDictionary()
# The image that last got each mark, which spares a search through all images.
_latest: WeakValueDictionary[int, Image] = WeakValueDictionary()


def marked(tokens: np.ndarray, spans: Sequence[ImageSpan]) -> np.ndarray:
    """The tokens with marks, which are negative, in place of the images' placeholders."""
    if not spans:
        return tokens
    tokens = tokens.astype(np.int64)
    for image, start, stop in spans:
        span = tokens[start:stop]
        is_placeholder = span == span[:1]
        count = int(is_placeholder.sum())
        mark = _first_mark(image) - count
        _images[mark, id(image)] = _latest[mark] = image
        span[is_placeholder] = mark
    return tokens


def has_images(tokens: np.ndarray) -> bool:
    return bool(tokens.min(initial=0) < 0)


def image_of(mark: int) -> tuple[Image, int]:
    """The image that a mark stands for, and its number of placeholders. What was marked keeps the image alive."""
    image = _latest.get(mark) or next(image for key, image in list(_images.items()) if key[0] == mark)
    return image, _first_mark(image) - int(mark)


def _first_mark(image: Image) -> int:
    """Its mark, but for the number of placeholders."""
    return -1 - int(image.digest[:15], 16)
