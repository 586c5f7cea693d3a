"""Problems in, experiences out, and the batches that are made of them.

A dataset is loaded in two steps. `readers.read_rows` gives its rows, wherever they are. `loading.to_problems` and
`loading.to_samples` then make problems, or examples and pairs, of them, by the `layouts` that their columns have.
"""

from .batch import collate
from .chat.reasoning import split_reasoning
from .episodes import split_episodes
from .experience import Experience, group_experiences
from .loading import load_problems
from .problems import Problem

__all__ = [
    "Experience",
    "Problem",
    "collate",
    "group_experiences",
    "load_problems",
    "split_episodes",
    "split_reasoning",
]
