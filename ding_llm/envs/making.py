"""Makes environments from whatever names them."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium

from ding_llm._core.log import logger
from ding_llm._core.plugins import Registry
from ding_llm.errors import InputError, first_line, import_extra, one_of, suggest

from .adapters import DIEngineEnv, GemEnv, ReasoningGymEnv, TextArenaEnv, layers
from .words import InWords

_LIBRARIES = {"textarena": "textarena", "gem": "gem-llm", "reasoning_gym": "reasoning-gym"}
_PLUGINS = Registry("environment")


def make_env(env: Any, **args: Any) -> gymnasium.Env[str, str]:
    """An environment in words, from a name as the `env` key takes it, a class, a factory, or an instance to copy."""
    return EnvMaker(env, args).text_env()


def is_env(value: Any) -> bool:
    """Whether this names an environment rather than rows."""
    if isinstance(value, str):
        return value in gymnasium.registry or value.partition(":")[0] in (*_LIBRARIES, "openenv") or ".py:" in value
    return callable(value) or hasattr(value, "reset") or hasattr(value, "score_answer")


class EnvMaker:
    """Makes a new instance for each episode."""

    def __init__(self, env: Any, args: Mapping[str, Any]) -> None:
        self._args = dict(args)
        self._factory = _factory(env, args) if isinstance(env, str) else env
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise InputError("Episodes already run side by side. Give one environment, not a vector of them.")
        if not is_env(self._factory):
            raise InputError(f"env is {env!r:.60}. Give an id, `file.py:Class`, a class, a factory or an environment.")
        kind = self._factory if isinstance(self._factory, type) else None
        if kind is None and (hasattr(self._factory, "reset") or not callable(self._factory)):
            if args:
                raise InputError("env_args have no effect on an environment that is already made. Pass its class.")
            kind = type(self._factory)
            self._factory = partial(deepcopy, self._factory)
        try:
            inspect.signature(self._factory).bind(**args)
        except TypeError as error:
            raise InputError(f"Cannot make the environment: {error}. Check env_args.") from None
        self.has_steps = kind is None or hasattr(kind, "step") or hasattr(kind, "score_answer")
        """False for a class in TRL's form, whose methods are tools."""
        self.is_remote = isinstance(env, str) and env.startswith("openenv:")
        self.is_openenv = self.is_remote or _is_openenv(kind)
        self.runs_alone = _is_openenv(kind) and not getattr(kind, "SUPPORTS_CONCURRENT_SESSIONS", False)
        """Whether its class says that two instances would disturb each other."""
        self._latest: Any = None
        self._announced = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_latest": None}

    def __call__(self) -> Any:
        """A new instance, in whatever form it has."""
        env = self._factory(**deepcopy(self._args))
        core = layers(env)[-1]
        previous = self._latest
        self._latest = core
        if core is previous and hasattr(core, "reset") and not _is_dataset(core):
            raise InputError(
                f"The factory returned the same {type(core).__name__} twice, but episodes run side by side and each "
                "needs its own. Make a new one in each call, or pass the instance itself to have it copied."
            )
        return env

    def text_env(self) -> gymnasium.Env[str, str]:
        """A new instance, behind the adapter that its methods call for."""
        env = self()
        if self.is_openenv or _is_openenv(type(env)):
            raise InputError("An OpenEnv environment has typed actions. Set env to its class, or to openenv:URL.")
        if _is_dataset(env):
            return ReasoningGymEnv(env)
        if not hasattr(env, "step") or not hasattr(env, "reset"):
            raise InputError(
                f"{type(env).__name__} lacks `reset` or `step`. If its methods are tools, set workflow=tools."
            )
        reset_parameters = inspect.signature(env.reset).parameters
        if "num_players" in reset_parameters:
            return TextArenaEnv(env)
        if "seed" not in reset_parameters and callable(getattr(env, "seed", None)):
            return DIEngineEnv(env)
        if not isinstance(env, gymnasium.Env):
            return GemEnv(env)
        if isinstance(getattr(env, "action_space", None), gymnasium.spaces.Discrete):
            if not self._announced:
                self._announced = True
                logger.info(
                    "%s has discrete actions, so InWords puts it into words. To choose the wording, wrap it in "
                    "ding_llm.envs.InWords yourself. To get whole replies, give it a text action_space.",
                    type(env.unwrapped).__name__,
                )
            return InWords(env)
        return env if {"seed", "options"} <= reset_parameters.keys() else GemEnv(env)


def _is_dataset(env: Any) -> bool:
    """Whether this is a dataset of reasoning-gym."""
    return hasattr(env, "score_answer") and not hasattr(env, "step")


def _is_openenv(kind: type | None) -> bool:
    """Whether this is a class of OpenEnv's environments. That library is slow to import, and need not be installed."""
    bases = kind.__mro__ if kind else ()
    return any(base.__name__ == "Environment" and base.__module__.startswith("openenv.") for base in bases)


def _check_names(name: str, entry_point: Any, args: Mapping[str, Any], *more: str) -> None:
    """Refuse a misspelt argument now. Making an instance to find out could be costly."""
    if not args:
        return
    try:
        made_by = pkgutil.resolve_name(entry_point) if isinstance(entry_point, str) else entry_point
    except (ImportError, gymnasium.error.Error) as error:
        raise InputError(f"env={name} cannot be loaded: {first_line(error)}") from error
    parameters = inspect.signature(made_by).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    known = [*parameters, *more]
    for key in args:
        if key not in known:
            raise InputError(f"env={name} has no argument {key!r}. {suggest(key, known)} Check env_args.")


def _factory(name: str, given: Mapping[str, Any]) -> Callable[..., Any]:
    """What makes the environment of this name: another library's, the user's own, or gymnasium's."""
    library, _, rest = name.partition(":")
    if library in ("http", "https", "ws", "wss"):
        raise InputError("env is a URL. For an OpenEnv server, write openenv:URL. An MCP server goes in tools.")
    if library == "openenv":
        import_extra("openenv.core", "openenv", "An OpenEnv server")
        from .openenv_client import OpenEnvClient

        if not rest.startswith(("http://", "https://")):
            raise InputError("Write env=openenv:http://HOST:PORT for a server, or env=file.py:Class for a class.")
        return partial(OpenEnvClient, rest)
    if library in _LIBRARIES and rest:
        module = import_extra(library, _LIBRARIES[library], f"env={name}")
        if library == "reasoning_gym":
            one_of("reasoning-gym dataset", rest, module.factory.DATASETS)
            _check_names(name, module.factory.DATASETS[rest][1], given)
            return lambda **args: module.create_dataset(rest, **{"seed": 0, "size": 1} | args)
        one_of(f"{library} environment", rest, module.envs.registration.ENV_REGISTRY)
        _check_names(name, module.envs.registration.ENV_REGISTRY[rest].entry_point, given)
        return lambda **args: module.make(rest, **args)
    is_import_path = "-v" not in name and ("." in name or rest)
    if name not in gymnasium.registry and (library.endswith(".py") or is_import_path):
        found: Callable[..., Any] = _PLUGINS.get(name)
        return found
    if rest:  # gymnasium's own way to name the module that registers an id.
        import_extra(library, library, f"env={name}")
    try:
        spec = gymnasium.spec(rest or name)
    except gymnasium.error.Error as error:
        raise InputError(f"env={name}: {first_line(error)} For your own, write file.py:Class.") from None
    _check_names(name, spec.entry_point, given, "max_episode_steps")
    # Its checker would hold replies to the few characters of a Text space.
    return lambda **args: gymnasium.make(spec, disable_env_checker=True, **args)
