"""The base of environments whose observations and actions are any text."""

import string
from typing import Any, TypeAlias

import gymnasium

Start: TypeAlias = tuple[str, dict[str, Any]]
Step: TypeAlias = tuple[str, float, bool, bool, dict[str, Any]]


class AnyText(gymnasium.spaces.Text):
    """The space of all strings. gymnasium's own refuses empty text and most characters, which models do write."""

    def __init__(self) -> None:
        super().__init__(32, min_length=0, charset=string.printable)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class TextEnv(gymnasium.Env[str, str]):
    """A gymnasium environment with its spaces set. Define `reset` and `step`."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
