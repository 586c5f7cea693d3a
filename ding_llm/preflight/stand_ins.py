"""Harmless code that takes the place of the user's, so that the rest of a config can be checked without running it."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import gymnasium

from ding_llm.config import Config
from ding_llm.config.environment import leaves
from ding_llm.config.schema import OperatorConfig, RewardEntry, TasksetEntry, WorkflowEntry
from ding_llm.policies.advantages import TokenAdvantageFn
from ding_llm.scrub import holds_args

# Importing these runs much code, and some of it downloads data.
_ENV_LIBRARIES = ("textarena", "gem", "openenv")
# The end of each place that may name the user's code.
_NAMES_CODE = re.compile(
    r"(^|\.)(loss|advantage|kl_estimator|kl_penalty_estimator|optimizer|priority_fn|selector|env|agent|workflow|reward"
    r"|(reward|buffer\.operators)\.\d+\.name|tools\.\d+(\.handler)?)$"
)


def stand_in_configs(cfg: Config) -> list[Config]:
    """The config with stand-ins that read all they can, and, if that differs, with ones that read nothing."""
    reading, plain = _with_stand_ins(cfg, reads=True), _with_stand_ins(cfg, reads=False)
    return [reading] if reading == plain else [reading, plain]


def is_own_code(name: str | None) -> bool:
    """Whether this is the path of the user's function or class. A file's name alone is a mistake."""
    return name is not None and (":" in name or "." in name) and not name.endswith(".py")


def own_code(cfg: Config) -> dict[str, str]:
    """Each path of the user's code that the config names, by its place."""
    found = {}
    for parts, value in leaves(cfg.model_dump(exclude_defaults=True)):
        place = ".".join(map(str, parts))
        is_argument = any(map(holds_args, parts))
        if isinstance(value, str) and is_own_code(value) and _NAMES_CODE.search(place) and not is_argument:
            found[place] = value
    return found


def entries_of(cfg: Config) -> Iterator[tuple[str, WorkflowEntry]]:
    """The config and each entry in it that may name an environment, with what goes before the names of its keys."""
    yield "", cfg
    for key in ("data.tasksets", "eval.sets"):
        for index, entry in enumerate(cfg.value_of(key)):
            yield f"{key}.{index}.", entry
    for name, entry in cfg.workflows.items():
        yield f"workflows.{name}.", entry


def _with_stand_ins(cfg: Config, reads: bool) -> Config:
    cfg = cfg.replace({})
    algorithm, replay = cfg.algorithm, cfg.buffer.replay
    if is_own_code(algorithm.loss):
        algorithm.loss, algorithm.loss_args = _path(reading_loss if reads else plain_loss), {}
    if is_own_code(algorithm.advantage):
        algorithm.advantage, algorithm.advantage_args = _path(ReadingAdvantage if reads else PlainAdvantage), {}
    for key in ("kl_estimator", "kl_penalty_estimator"):
        if is_own_code(getattr(algorithm, key)):
            setattr(algorithm, key, "k3")
    if is_own_code(replay.priority_fn):
        replay.priority_fn, replay.priority_fn_args = "decay_limit_randomization", {}
    cfg.buffer.operators = [
        OperatorConfig(name="reward_filter") if is_own_code(operator.name) else operator
        for operator in cfg.buffer.operators
    ]
    for _, entry in entries_of(cfg):
        _replace_episode_code(entry, reads)
        if isinstance(entry, Config | TasksetEntry):
            entry.reward = _reward_stand_in(entry.reward)
    return cfg


def _replace_episode_code(entry: WorkflowEntry, reads: bool) -> None:
    if entry.env and _is_foreign_env(entry.env):
        entry.env = _path(SteppingEnv if reads else ToolEnv)
    if is_own_code(entry.agent):
        entry.agent = _path(agent)
    if is_own_code(entry.workflow):
        entry.workflow = _path(workflow)
    others = [_with_handler(given) for given in entry.tools if not _is_own_tool(given)]
    entry.tools = others if len(others) == len(entry.tools) else [_path(tool), *others]


def _is_foreign_env(name: str) -> bool:
    """Whether making this environment would import the user's code, or a library that is not to run yet."""
    library, _, rest = name.partition(":")
    if library in _ENV_LIBRARIES and rest:
        is_well_formed = library != "openenv" or rest.startswith(("http://", "https://"))
        return is_well_formed and find_spec(library) is not None
    if name in gymnasium.registry or library in ("reasoning_gym", "http", "https", "ws", "wss"):
        return False
    return bool(rest) or ("-v" not in name and is_own_code(name))


def _is_own_tool(given: str | dict[str, Any]) -> bool:
    if isinstance(given, str):
        return is_own_code(given) and not given.startswith(("http://", "https://"))
    return given.keys() == {"schema_path", "handler"}  # Its schema is found by the name of its handler.


def _with_handler(given: str | dict[str, Any]) -> str | dict[str, Any]:
    if isinstance(given, dict) and isinstance(given.get("handler"), str) and is_own_code(given["handler"]):
        return given | {"handler": _path(reward)}  # It takes any keywords.
    return given


def _reward_stand_in(given: str | list[RewardEntry] | None) -> str | list[RewardEntry] | None:
    """Rewards that differ get stand-ins that differ, as task sets must agree on the one that evaluates."""
    parts = [RewardEntry(name=given)] if isinstance(given, str) else given or []
    if not any(is_own_code(part.name) for part in parts):
        return given
    return [
        RewardEntry(name=_path(reward), args={"replaces": part.model_dump()}) if is_own_code(part.name) else part
        for part in parts
    ]


def _path(stand_in: Any) -> str:
    return f"{__name__}:{stand_in.__name__}"


def without_stand_ins(message: str) -> str:
    """A message in which no stand-in is named."""
    return re.sub(rf"{re.escape(__name__)}:\w+", "<your code>", message)


# Only the signatures of these are read.


def reading_loss(logprob: Any, advantages: Any, teacher_logprobs: Any, expert_mask: Any) -> None: ...


reading_loss.loss_agg_mode = "seq-mean-token-sum-norm"  # type: ignore[attr-defined]


def plain_loss(logprob: Any) -> None: ...


class ReadingAdvantage(TokenAdvantageFn):
    def compute(self, token_level_rewards: Any, values: Any, teacher_logprobs: Any) -> Any: ...


class PlainAdvantage(TokenAdvantageFn):
    def compute(self) -> Any: ...


class ToolEnv:
    """An environment in TRL's form, whose methods are tools."""

    def __init__(self, /, **args: Any) -> None: ...

    def reset(self) -> None: ...


class SteppingEnv(ToolEnv):
    def step(self, action: str) -> None: ...


def reward(**arguments: Any) -> None: ...


def agent(run: Any) -> None: ...


def tool() -> None:
    """A tool needs a description."""


async def workflow(episode: Any, /, **arguments: Any) -> None: ...
