"""The workflow that plays one episode of an environment."""

from collections.abc import Mapping
from typing import Any

from ding_llm._core.failures import describe
from ding_llm.data.chat.messages import as_content, checked_messages, parts_of, text_of
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError

from .episode import Episode
from .history import Messages
from .own_random import OwnRandom, RandomUse

_RESULTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


class EnvLoop:
    """Plays a new instance of the environment. Each observation is a user message, and each whole reply an action."""

    def __init__(self, maker: EnvMaker) -> None:
        self._maker = maker
        self._random_use = RandomUse()

    async def __call__(self, episode: Episode) -> None:
        env: Any = None
        row = episode.problem.row
        seed = episode.seed

        async def make_and_reset() -> Any:
            nonlocal env
            env = await episode.call(self._maker.text_env)
            return await episode.call(env.reset, seed=seed, options=row if row.keys() - {"seed"} else None)

        own_random = OwnRandom(episode.runner, self._random_use)
        try:
            observation, info = _checked(await own_random.start(make_and_reset), "reset")
            observed = add_first_observation(episode, observation)
            while True:
                episode.state = str(info.get("env_state_hash", _state_of(observed)))
                reply = await episode.reply()
                episode.add_reward(0)  # The episode is the environment's to score, also if this step never ends.
                result = await own_random.step(env.step, reply.text)
                observation, reward, terminated, truncated, info = _checked(result, "step")
                episode.add_reward(reward)
                if scalars := {str(key): value for key, value in info.items() if isinstance(value, int | float | str)}:
                    episode.info["env"] = scalars
                if terminated or truncated:
                    break
                observed = _as_messages(observation)
                episode.messages += observed
            if isinstance(observation, str) and observation:
                episode.messages += _as_messages(observation)
            episode.end(truncated=not terminated)
        finally:
            if env is not None:
                await close_env(episode, env)


def add_first_observation(episode: Episode, observation: Any) -> Messages:
    """Join the first observation to the row's prompt, and return it as messages.

    A text that repeats the prompt takes its place.
    """
    observed = _as_messages(observation)
    last = episode.messages[-1] if episode.messages else {}
    if _is_messages(observation) or last.get("role") != "user":
        episode.messages += observed
        return observed
    prompt, content = last["content"], observed[0]["content"]
    if isinstance(prompt, str) and isinstance(content, str):
        last["content"] = content if prompt in content else f"{prompt}\n\n{content}".rstrip("\n")
    elif content:
        last["content"] = [*parts_of(prompt), *parts_of("\n\n"), *parts_of(content)]
    return observed


async def close_env(episode: Episode, env: Any) -> None:
    try:
        await episode.call(env.close)
    except Exception as error:  # The outcome is settled, and stays.
        episode.info["close_error"] = describe(error)


def _is_messages(observation: Any) -> bool:
    if not isinstance(observation, list) or not observation:
        return False
    return all(isinstance(item, Mapping) and ("role" in item or "type" not in item) for item in observation)


def _as_messages(observation: Any) -> Messages:
    """An observation as it is now. The environment may go on to draw into the same image."""
    if _is_messages(observation):
        return [dict(message) for message in checked_messages(observation, "An observation")]
    if (content := as_content(observation, "An observation")) is not None:
        return [{"role": "user", "content": content}]
    raise InputError(
        f"The environment's observation is {observation!r:.60}. Return text, a PIL image, a list of those or a list "
        "of messages, or wrap the environment in ding_llm.envs.InWords."
    )


def _state_of(observed: Messages) -> str:
    return "\n".join(text_of(message.get("content"), with_digests=True) for message in observed)


def _checked(result: Any, method: str) -> tuple[Any, ...]:
    """What `reset` or `step` returned, with an empty `info` for None."""
    names = _RESULTS[method]
    if not isinstance(result, tuple) or len(result) != len(names) or not isinstance(result[-1] or {}, Mapping):
        raise InputError(f"The environment's {method} must return ({', '.join(names)}), not {result!r:.60}.")
    return (*result[:-1], result[-1] or {})
