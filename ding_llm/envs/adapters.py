"""Other libraries' environments behind gymnasium's interface. None of the libraries is imported here."""

import re
from dataclasses import replace
from typing import Any

from ding_llm._core.plugins import accepted
from ding_llm.data.chat.messages import as_content, parts_of
from ding_llm.data.chat.reasoning import split_reasoning
from ding_llm.errors import InputError

from .text import Start, Step, TextEnv


def layers(env: Any) -> list[Any]:
    """An environment's wrappers from the outside in, and last the environment itself."""
    inner = getattr(env, "__dict__", {}).get("env")
    return [env, *layers(inner)] if hasattr(inner, "step") else [env]


class _Adapter(TextEnv):
    def __init__(self, env: Any) -> None:
        super().__init__()
        self.env = env

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class GemEnv(_Adapter):
    """Adapts GEM, and any class with gymnasium's results whose `reset` lacks arguments. Shows `info["suffix"]`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # GEM's observation wrapper repeats the whole history, which the conversation already holds.
        outer: Any = self
        for layer in layers(env):
            class_names = [kind.__name__ for kind in type(layer).__mro__]
            if hasattr(layer, "obs_queue") and "ObservationWrapper" in class_names:
                outer.env = layer.env
            else:
                outer = layer

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        given = {"seed": seed} | ({} if options is None else {"options": options})
        result = _with_suffix(self.env.reset(**accepted(self.env.reset, given)))
        match result:
            case (str(observation), {"prefix": str(prefix)} as info):
                return prefix + observation.removeprefix(prefix), info
            case (observation, {"prefix": str(prefix)} as info) if content := as_content(observation, "An observation"):
                return [*parts_of(prefix), *parts_of(content)], info
        return result

    def step(self, action: str) -> Any:
        # GEM's own environments would find a move in the reasoning. A user's class gets the whole reply.
        if any(kind.__module__.startswith("gem.envs.") for kind in type(layers(self.env)[-1]).__mro__):
            action = split_reasoning(action).answer
        return _with_suffix(self.env.step(action))


def _with_suffix(result: Any) -> Any:
    match result:
        case (str(observation), *rest, {"suffix": str(suffix)} as info):
            text = observation if observation.endswith(suffix) else f"{observation.rstrip()}\n{suffix}"
            return (text, *rest, info)
        case (observation, *rest, {"suffix": str(suffix)} as info) if content := as_content(
            observation, "An observation"
        ):
            return ([*parts_of(content), *parts_of(suffix)], *rest, info)
    return result


class DIEngineEnv(_Adapter):
    """Adapts DI-engine's and old gym's form: `seed(seed)`, an observation from `reset()`, four results of `step`."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        if seed is not None:
            self.env.seed(seed, **accepted(self.env.seed, {"dynamic_seed": False}))
        return self.env.reset(), {}

    def step(self, action: str) -> Step:
        observation, reward, done, info = self.env.step(action)
        truncated = bool(done and (info or {}).get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info


class TextArenaEnv(_Adapter):
    """Adapts TextArena's games of one player. Only the game's new messages are shown, whatever wraps it."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Its observation wrappers repeat the whole history, which the conversation already holds.
        self._game = layers(env)[-1]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        try:
            self.env.reset(num_players=1, seed=seed)
        except AssertionError as error:
            raise InputError(
                f"TextArena refuses a game of one player: {error}. Choose a single-player game."
            ) from error
        return self._new_messages(), {}

    def step(self, action: str) -> Step:
        done, info = self.env.step(split_reasoning(action).answer)
        observation = self._new_messages()
        if not done:
            return observation, 0.0, False, False, dict(info)
        rewards, outcome = self.env.close()
        return observation or outcome[0].get("reason") or "", float(rewards[0]), True, False, {**info, **outcome[0]}

    def close(self) -> None:
        """Do nothing, as TextArena's `close` only reports the result."""

    def _new_messages(self) -> str:
        player, messages = self._game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)


class ReasoningGymEnv(_Adapter):
    """One question of a reasoning-gym dataset for each seed, scored by the dataset, with its partial credit.

    The answer is what stands in the last `<answer>` tags, or else the whole reply. Reasoning is not read.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        offset = int(self.np_random.integers(2**31)) if seed is None else seed
        # Entry n of a dataset is entry 0 of the one whose seed is n more, so there is no end to them.
        self._dataset = type(self.env)(replace(self.env.config, seed=self.env.seed + offset, size=1))
        self._entry = self._dataset[0]
        return self._entry["question"], {}

    def step(self, action: str) -> Step:
        text = split_reasoning(action).answer
        tagged = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
        answer = (tagged[-1] if tagged else text).strip()
        return "", float(self._dataset.score_answer(answer, self._entry)), True, False, {}
