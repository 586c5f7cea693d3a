"""Puts an environment with discrete actions into words."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

from ding_llm.data.chat.messages import as_content, parts_of, text_and_images, text_of
from ding_llm.data.chat.reasoning import split_reasoning
from ding_llm.errors import InputError

from .text import AnyText

_LAKE_RULES = "You are P on a frozen lake. Reach the goal G. F and S are safe, and H is a hole."


class InWords(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Shows `rules` once and `describe(observation)` on each turn, and plays the last of `actions` that a reply names.

    A reply that names none gets `invalid_reward`, and the environment does not move. FrozenLake needs no arguments.
    Elsewhere actions are by default their numbers, and `invalid_reward` is -1, so that stalling does not pay.
    `describe` gives text, a PIL image, or a list of those. By default, images are shown as they are.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        actions: Sequence[str] | None = None,
        describe: Callable[[Any], Any] | None = None,
        rules: str | None = None,
        invalid_reward: float | None = None,
    ) -> None:
        super().__init__(env)
        space = env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise InputError(f"Only discrete actions can be put into words, not {space}. Let `step` take text.")
        self._first = int(space.start)
        count = int(space.n)
        lake = isinstance(env.unwrapped, FrozenLakeEnv)
        usual = ["left", "down", "right", "up"] if lake else [str(self._first + index) for index in range(count)]
        self._actions = [name.lower() for name in actions or usual]
        if len(set(self._actions)) != count or len(self._actions) != count:
            raise InputError(f"The environment has {count} actions. Give as many different names, not {self._actions}.")
        names = "|".join(map(re.escape, sorted(self._actions, key=len, reverse=True)))
        self._action_pattern = re.compile(rf"(?<!\w)({names})(?!\w)")
        self._describe = describe or (self._lake if lake else _as_it_is)
        self._rules = (_LAKE_RULES if lake else "") if rules is None else rules
        self._invalid_reward = (0.0 if lake else -1.0) if invalid_reward is None else invalid_reward
        self._ask = f"Reply with one of: {', '.join(self._actions)}."
        self.observation_space, self.action_space = AnyText(), AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._show(observation)
        opening = f"{self._rules} {self._ask}\n".lstrip()
        shown = opening + self._shown if isinstance(self._shown, str) else [*parts_of(opening), *self._shown]
        return shown, self._with_state(info)

    def step(self, action: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        named = self._action_pattern.findall(split_reasoning(action).answer.lower())
        if not named:
            return self._ask, self._invalid_reward, False, False, self._with_state({"invalid_action": True})
        observation, reward, terminated, truncated, info = self.env.step(self._first + self._actions.index(named[-1]))
        self._show(observation)
        return self._shown, float(reward), terminated, truncated, self._with_state(info)

    def _show(self, observation: Any) -> None:
        described = self._describe(observation)
        self._shown = as_content(described, "An observation") or str(described)

    def _with_state(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"env_state_hash": text_of(self._shown, with_digests=True)} | info

    def _lake(self, position: Any) -> str:
        lake: Any = self.env.unwrapped
        cells = lake.desc.astype(str)
        cells.flat[int(position)] = "P"
        return "\n".join(map(" ".join, cells))


def _as_it_is(observation: Any) -> Any:
    first, *images = text_and_images(observation)
    if not isinstance(first, str):
        return first
    return [f"Observation: {first}", *images] if images else f"Observation: {observation}"
