"""Puts the tokens of images into a rendered conversation, and finds them again among its ids."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from ding_llm.data.images import Image, ImageSpan
from ding_llm.errors import InputError

IMAGE = "\ufdd1\ufdee"
"""Stands for an image in a message's text. Unicode keeps these two for a program's own use."""
_DIGEST = re.compile(IMAGE + "[0-9a-f]{64}")


class ImageFormat(Protocol):
    """How a model's prompts hold an image."""

    token_id: int

    @property
    def placeholder(self) -> str: ...

    def expansion(self, image: Image) -> str: ...


def with_image_tokens(text: str, images: Sequence[Image], image_format: ImageFormat, where: str) -> str:
    """The text with each placeholder expanded. A digest follows each, so that other images make another text."""
    first, *pieces = text.split(image_format.placeholder)
    if len(pieces) != len(images):
        raise InputError(
            f"{where}: the messages hold {len(images)} images, but the chat template writes "
            f"{image_format.placeholder} {len(pieces)} times. Put images into user messages, and use the template "
            "of the model's processor."
        )
    pairs = zip(images, pieces, strict=True)
    return first + "".join(f"{image_format.expansion(image)}{IMAGE}{image.digest}{piece}" for image, piece in pairs)


def without_digests(text: str) -> str:
    return _DIGEST.sub("", text)


def find_spans(
    ids: Sequence[int], images: Sequence[Image], token_counts: Sequence[int], token_id: int, replies: Iterable[slice]
) -> list[ImageSpan]:
    """Where each image's tokens are. One that the model wrote, in any of the `replies`, belongs to no image."""
    is_image = np.asarray(ids) == token_id
    for reply in replies:
        is_image[reply] = False
    places = np.flatnonzero(is_image).tolist()
    if len(places) < sum(token_counts):
        raise InputError(f"The tokenizer does not make token {token_id} of an image's text. Use the model's own.")
    spans = []
    taken = 0
    for image, count in zip(images, token_counts, strict=True):
        spans.append(ImageSpan(image, places[taken], places[taken + count - 1] + 1))
        taken += count
    return spans
