"""Two small games of several turns."""

import re
from typing import Any

import gymnasium

from ding_llm.data.chat.reasoning import split_reasoning
from ding_llm.errors import InputError, positive

from .text import Start, Step, TextEnv


def _only_number(reply: str) -> int | None:
    """The whole number in a reply. None if there are several, so that listing them all earns nothing."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", split_reasoning(reply).answer)
    return int(numbers[0]) if len(numbers) == 1 and len(numbers[0]) < 20 and "." not in numbers[0] else None


class GuessNumber(TextEnv):
    """Find a number from 1 to `high` by the hints "higher" and "lower". A hit gives 1, a reply without a guess -0.1."""

    def __init__(self, high: int = 9, guesses: int = 4) -> None:
        super().__init__()
        self._high = int(positive("high", high))
        self._guesses = int(positive("guesses", guesses))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._target = int(self.np_random.integers(self._high)) + 1
        self._left = self._guesses
        self._range = 1, self._high
        return (
            f"Guess my number from 1 to {self._high}. You have {self._left} tries. Reply with one number.",
            self._info(),
        )

    def step(self, action: str) -> Step:
        guess = _only_number(action)
        self._left -= 1
        if guess == self._target:
            return "Right.", 1.0, True, False, self._info()
        if guess is None:
            return "Reply with one number.", -0.1, not self._left, False, self._info()
        low, high = self._range
        if guess < self._target:
            self._range = max(low, guess + 1), high
            hint = f"Higher than {guess}."
        else:
            self._range = low, min(high, guess - 1)
            hint = f"Lower than {guess}."
        return hint, 0.0, not self._left, False, self._info()

    def _info(self) -> dict[str, Any]:
        return {"env_state_hash": f"{self._range} {self._left}"}


class RunningTotal(TextEnv):
    """Keep a total over `turns` additions and subtractions of up to `largest`. Each right total gives 1 / `turns`.

    A reply without one number gives -0.1. The total is never shown, so it must come from the conversation.
    """

    def __init__(self, turns: int = 3, largest: int = 9) -> None:
        super().__init__()
        self._turns = int(positive("turns", turns))
        self._largest = int(positive("largest", largest))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._total = int(self.np_random.integers(1, 2 * self._largest + 1))
        self._left = self._turns
        start = self._total
        return f"What is {start} {self._change()}? Reply with the number only.", self._info()

    def step(self, action: str) -> Step:
        if not self._left:
            raise InputError("The episode is over. Call reset.")
        total = _only_number(action)
        reward = -0.1 if total is None else (total == self._total) / self._turns
        self._left -= 1
        return f"And that {self._change()}?" if self._left else "Done.", reward, not self._left, False, self._info()

    def _change(self) -> str:
        """Add a random amount to the total or take it off, and return that as text."""
        size = int(self.np_random.integers(1, self._largest + 1))
        sign = -1 if size <= self._total and self.np_random.random() < 0.5 else 1
        self._total += sign * size
        return f"{'+' if sign > 0 else '-'} {size}"

    def _info(self) -> dict[str, Any]:
        return {"env_state_hash": f"{self._total} {self._left}"}


gymnasium.register("ding_llm/GuessNumber-v0", f"{__name__}:GuessNumber")
gymnasium.register("ding_llm/RunningTotal-v0", f"{__name__}:RunningTotal")
