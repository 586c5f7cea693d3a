"""What an agent is given for one episode, and what is the same for functions and programs."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ding_llm._core.failures import describe
from ding_llm.data import Problem
from ding_llm.errors import InputError, import_extra
from ding_llm.rollout.episodes.episode import Episode

from . import key_watch  # noqa: F401  # It must ask for reports of calls before any episode begins.
from .chat import MODEL_NAME
from .session import AgentSession

# Agents' libraries would send traces or usage data to their vendors, or fetch price lists.
_OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class AgentRun:
    """The one argument of an agent."""

    base_url: str
    """For OpenAI's and Anthropic's clients alike."""
    api_key: str = field(repr=False)
    """It holds for this episode alone."""
    problem: Problem
    """A copy, which the agent may edit."""
    seed: int
    """The same for the whole group: the row's `seed`, or else one for this draw of the problem."""
    sample: int
    """The episode's place in its group."""
    info: dict[str, Any]
    """Goes to the experience's `info`."""
    model: str = MODEL_NAME
    """A name to ask for. Any other gets the same model."""

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which to start a program that calls the endpoint: this process's, and the URL and key."""
        return {
            **os.environ,
            **quiet_variables(os.environ),
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
            "ANTHROPIC_AUTH_TOKEN": self.api_key,
        }


def quiet_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment, so that an agent sends nothing to a vendor, nor its calls through a proxy."""
    variables = {name: value for name, value in _OFFLINE.items() if name not in environment}
    direct = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    has_proxy = any(name.lower() in ("http_proxy", "all_proxy") for name in environment)
    if has_proxy and not {"127.0.0.1", "*"} & set(direct.split(",")):
        variables |= dict.fromkeys(["no_proxy", "NO_PROXY"], f"{direct},127.0.0.1".lstrip(","))
    return variables


def require_extra() -> None:
    import_extra("aiohttp", "agents", "An agent's endpoint")


def no_reply_error(timeout_s: float) -> TimeoutError:
    return TimeoutError(f"The agent got no reply for rollout.step_timeout_s={timeout_s:g}.")


async def play_agent(
    episode: Episode, agent: Callable[[AgentRun, AgentSession], Awaitable[Any]], must_call: bool = False
) -> Any:
    """Serve an agent until it ends, and return what it does. One that fails after meeting a limit is only cut off.

    `must_call` is that of `KeyWatch.held`.
    """
    from .endpoint import Endpoint

    if not episode.tokenizer.chat_template:
        raise InputError("An agent sends messages, but the tokenizer has no chat template. Use an instruct model.")
    endpoint = await Endpoint.running()
    session = AgentSession(episode)
    try:
        with endpoint.serving(session) as key, endpoint.key_watch.held(key, episode.runner, must_call):
            run = AgentRun(f"{endpoint.url}/v1", key, episode.problem, episode.seed, episode.sample, episode.info)
            result = await agent(run, session)
    except Exception as error:
        if not session.met_limit or session.has_only_untrained_replies:
            raise
        episode.info["ended_on"] = describe(error)
        episode.runner.cut_off(session.met_limit)
    session.finish()
    return result
