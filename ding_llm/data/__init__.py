"""Problems in, experiences out, and the batches that are made of them."""

from .batch import collate
from .chat.reasoning import split_reasoning
from .episodes import split_episodes
from .experience import Experience, group_experiences
from .problems import Problem, load_problems

__all__ = [
    "Experience",
    "Problem",
    "collate",
    "group_experiences",
    "load_problems",
    "split_episodes",
    "split_reasoning",
]
