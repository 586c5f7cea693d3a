"""Gives each image's placeholder tokens an id of their own, its mark.

All images have the same placeholder. With marks, prefix trees and caches tell sequences apart by their ids alone.
"""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from ding_llm.data.images import Image, ImageSpan

# By mark and identity, as one of two equal images may outlive the other.
_images: WeakValueDictionary[tuple[int, int], Image] = WeakValueDictionary()


def marked(tokens: np.ndarray, spans: Sequence[ImageSpan]) -> np.ndarray:
    """The tokens with marks, which are negative, in place of the images' placeholders."""
    if not spans:
        return tokens
    tokens = tokens.astype(np.int64)
    for image, start, stop in spans:
        mark = -1 - int(image.digest[:15], 16)
        _images[mark, id(image)] = image
        span = tokens[start:stop]
        span[span == span[:1]] = mark
    return tokens


def has_images(tokens: np.ndarray) -> bool:
    return bool(tokens.min(initial=0) < 0)


def image_of(mark: int) -> Image:
    """The image that a mark stands for. The row or request that was marked keeps it alive."""
    return next(image for (own_mark, _), image in list(_images.items()) if own_mark == mark)
