"""The workflow that plays one episode of an environment."""

from collections.abc import Mapping
from typing import Any

from ding_llm._core.failures import describe
from ding_llm.data.columns import checked_messages
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError

from .episode import Episode
from .own_random import OwnRandom, RandomUse


class EnvLoop:
    """Each observation is a user message, and each whole reply an action."""

    def __init__(self, make: EnvMaker) -> None:
        self._make, self._use = make, RandomUse()

    async def __call__(self, episode: Episode) -> None:
        calls = OwnRandom(episode, self._use)
        try:
            await self._play(episode, calls)
        finally:
            try:
                if calls.env is not None:
                    await episode.call(calls.env.close)
            except Exception as error:  # The outcome is settled, and stays.
                episode.info["close_error"] = describe(error)

    async def _play(self, episode: Episode, calls: OwnRandom) -> None:
        row = episode.problem.row
        given = {"seed": episode.seed, "options": row if row.keys() - {"seed"} else None}
        start = await calls.start(self._make.text_env, lambda env: episode.call(env.reset, **given))
        observation, info = _checked(start, 2, "reset", "observation, info")
        open_with(episode, observation)
        while True:
            episode.state = str(info.get("env_state_hash", observation))
            action = (await episode.reply()).text
            episode.add_reward(0)  # The episode is the environment's to score, also if this step never ends.
            shape = "observation, reward, terminated, truncated, info"
            observation, reward, terminated, truncated, info = _checked(
                await calls.step(calls.env.step, action), 5, "step", shape
            )
            episode.add_reward(reward)
            if numbers := {str(key): value for key, value in info.items() if isinstance(value, int | float | str)}:
                episode.info["env"] = numbers
            if terminated or truncated:
                episode.messages += _as_messages(observation) if isinstance(observation, str) and observation else []
                episode.end(truncated=not terminated)
                return
            episode.messages += _as_messages(observation)


def open_with(episode: Episode, observation: Any) -> None:
    """Add the first observation to the row's prompt, unless it already repeats that."""
    messages, last = _as_messages(observation), episode.messages[-1:]
    if last and isinstance(observation, str) and last[0]["role"] == "user" and isinstance(last[0]["content"], str):
        prompt = last[0]["content"]
        last[0]["content"] = observation if prompt in observation else f"{prompt}\n\n{observation}".rstrip("\n")
    else:
        episode.messages += messages


def _as_messages(observation: Any) -> list[dict[str, Any]]:
    if isinstance(observation, str):
        return [{"role": "user", "content": str(observation)}]
    if isinstance(observation, list) and observation and all(isinstance(each, Mapping) for each in observation):
        return [dict(each) for each in checked_messages(observation, "An observation")]
    raise InputError(
        f"The environment's observation is {observation!r:.60}. Return text or a list of messages, "
        "or wrap the environment in ding_llm.envs.InWords."
    )


def _checked(result: Any, size: int, method: str, shape: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != size or not isinstance(result[-1] or {}, Mapping):
        raise InputError(f"The environment's {method} must return ({shape}), not {result!r:.60}.")
    return (*result[:-1], result[-1] or {})
