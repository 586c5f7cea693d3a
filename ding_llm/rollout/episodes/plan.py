"""Builds a workflow from the keys of a `WorkflowEntry`, such as `env`, `tools`, `agent` and `workflow`."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ding_llm._core.alarm_watch import running_user_code
from ding_llm._core.failures import FailureWatch
from ding_llm._core.plugins import Registry, accepted
from ding_llm.config import Config
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError, one_of
from ding_llm.rollout.agents.command import AgentCommand
from ding_llm.rollout.agents.function import AgentFunction

from .driver import Workflow
from .env_loop import EnvLoop
from .episode import Episode
from .openenv_loop import OpenEnvLoop
from .tool_loop import ToolLoop
from .toolbox import Toolbox

WORKFLOW = Registry("workflow")
BUILT_IN = ("single_turn", "env", "tools", "agent")


@dataclass(eq=False)
class Plan:
    """How the problems that share some settings are attempted."""

    workflow: Workflow | None
    """None: one reply, which needs no episode around it."""
    may_score: bool
    """Whether its episodes may bring their own rewards. Those that cannot also need a prompt."""
    returns_reward: bool
    """Whether it is a function of the user's, which may return one."""
    uses_seed: bool
    watch: FailureWatch
    toolbox: Toolbox
    max_episodes: int | None
    """How many its servers or its environment allow at a time."""


def build_plan(cfg: Config, settings: dict[str, Any], key: str, strict: bool) -> Plan:
    """Build the plan that `key` names in every process. `strict`: all settings are meant for this workflow."""
    maker = EnvMaker(settings["env"], settings.get("env_args", {})) if "env" in settings else None
    tools = Toolbox(settings.get("tools", []))
    name = settings.get("workflow") or _default_workflow(settings, maker, tools)
    workflow: Workflow | None
    if name == "single_turn":
        workflow, used, may_score = None, set[str](), False
    elif name == "env" and maker:
        workflow = OpenEnvLoop(maker) if maker.is_openenv else EnvLoop(maker)
        used, may_score = {"env"}, True
    elif name == "tools" and (tools or maker):
        if maker and maker.has_steps and not strict:  # It is inherited, and meant for the workflow `env`.
            maker = None
        if maker and maker.is_openenv:
            raise InputError("An OpenEnv environment brings its own tools. Unset workflow and tools.")
        workflow, used, may_score = ToolLoop(tools, maker), {"env", "tools"}, maker is not None
    elif name == "agent" and "agent" in settings:
        workflow, used, may_score = AgentFunction(settings["agent"]), {"agent"}, True
    elif name == "agent" and "agent_command" in settings:
        workflow, used, may_score = AgentCommand(settings["agent_command"]), {"agent_command"}, False
    elif name in BUILT_IN and name not in WORKFLOW:
        raise InputError(f"The workflow {name} has nothing to work with. Set {name}.")
    else:
        workflow, used = _user_workflow(name, settings.get("workflow_args", {}), maker, tools)
        may_score = True
    uses_env = maker is not None and "env" in used
    if uses_env:
        used.add("env_args")
    label = name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
    unused = settings.keys() - used - {"workflow"}
    if strict and unused and not cfg.data.workflow_key:
        raise InputError(f"{min(unused)} has no effect on the workflow {label}. Unset it, or change the workflow.")
    who = {"env": "The environment", "tools": "The tool loop", "agent": "The agent"}.get(label, f"The workflow {label}")
    watch = FailureWatch(who, "episodes", cfg.max_failed_steps, key)
    max_episodes = tools.max_episodes if "tools" in used else None
    if maker and uses_env and maker.runs_alone:
        max_episodes = 1
    returns_reward = may_score and not isinstance(workflow, EnvLoop | OpenEnvLoop | ToolLoop)
    return Plan(workflow, may_score, returns_reward, uses_env, watch, tools, max_episodes)


def _default_workflow(settings: dict[str, Any], maker: EnvMaker | None, tools: Toolbox) -> str:
    if "agent" in settings or "agent_command" in settings:
        return "agent"
    if maker and maker.has_steps:
        return "env"
    return "tools" if maker or tools else "single_turn"


def _user_workflow(
    source: Any, args: dict[str, Any], maker: EnvMaker | None, tools: Toolbox
) -> tuple[Workflow, set[str]]:
    """The user's function with its arguments bound, and the names of the settings that it takes."""
    if isinstance(source, str):
        if ":" not in source and "." not in source:
            one_of("workflow", source, [*BUILT_IN, *WORKFLOW])
        fn = WORKFLOW.build(source, args)
    else:
        fn = partial(source, **args) if callable(source) else source
    inner = fn.func if isinstance(fn, partial) else fn
    if not inspect.iscoroutinefunction(inner) and not inspect.iscoroutinefunction(type(inner).__call__):
        raise InputError(f"A workflow is an `async def` of an episode, unlike {inner!r:.60}.")
    offered: dict[str, Any] = {}
    if maker:
        offered["env"] = maker.text_env if maker.has_steps and not maker.is_openenv else maker
    if tools:
        offered["tools"] = tools
    taken = accepted(fn, offered)
    used = {"workflow_args", *taken}
    toolbox = taken.pop("tools", None)
    return partial(_play_user_workflow, partial(fn, **taken), toolbox), used


async def _play_user_workflow(fn: Callable[..., Any], toolbox: Toolbox | None, episode: Episode) -> Any:
    if toolbox is None:
        with running_user_code():
            return await fn(episode)
    async with toolbox.open(episode.runner) as tools:
        try:
            with running_user_code():
                return await fn(episode, tools=tools.functions)
        finally:  # The workflow may have taken a server's failure for that of a call.
            if not isinstance(sys.exception(), asyncio.CancelledError):
                await tools.check_servers()
