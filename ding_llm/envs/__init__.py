"""Environments in words: two small ones, and adapters that give others gymnasium's interface."""

from .adapters import DIEngineEnv, GemEnv, ReasoningGymEnv, TextArenaEnv
from .builtin import GuessNumber, RunningTotal
from .making import make_env
from .text import TextEnv
from .words import InWords

__all__ = [
    "DIEngineEnv",
    "GemEnv",
    "GuessNumber",
    "InWords",
    "ReasoningGymEnv",
    "RunningTotal",
    "TextArenaEnv",
    "TextEnv",
    "make_env",
]
