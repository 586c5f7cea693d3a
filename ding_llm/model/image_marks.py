"""Gives each image's placeholder tokens an id of their own, its mark.

All images have the same placeholder. With marks, prefix trees and caches tell sequences apart by their ids alone.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from ding_llm.data.images import Image, ImageSpan

# By mark, number of placeholders and identity, as one of two equal images may outlive the other.
_images: WeakValueDictionary[tuple[int, int, int], Image] = WeakValueDictionary()


def marked(tokens: np.ndarray, spans: Sequence[ImageSpan]) -> np.ndarray:
    """The tokens with marks, which are negative, in place of the images' placeholders."""
    if not spans:
        return tokens
    tokens = tokens.astype(np.int64)
    for image, start, stop in spans:
        span = tokens[start:stop]
        is_placeholder = span == span[:1]
        count = int(is_placeholder.sum())
        mark = -1 - int(image.digest[:15], 16) - count
        _images[mark, count, id(image)] = image
        span[is_placeholder] = mark
    return tokens


def has_images(tokens: np.ndarray) -> bool:
    return bool(tokens.min(initial=0) < 0)


def image_of(mark: int) -> tuple[Image, int]:
    """The image that a mark stands for, and its number of placeholders. What was marked keeps the image alive."""
    return next((image, count) for (own_mark, count, _), image in list(_images.items()) if own_mark == mark)
