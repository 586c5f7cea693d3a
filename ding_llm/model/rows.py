"""What a training pass is given."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ding_llm.data.images import ImageSpan

from .image_marks import marked
from .kept_sets import KeptSets


class Row(NamedTuple):
    """A sequence, and the positions in it of the tokens to score. It ends on the last of them."""

    tokens: np.ndarray
    actions: np.ndarray
    temperature: float = 1.0
    images: Sequence[ImageSpan] = ()
    kept: KeptSets | None = None
    """For each action, the set that it is scored within. None: the whole vocabulary."""

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that the model reads, with each image's placeholders marked as that image's."""
        return marked(self.tokens[:-1], self.images)
