"""Chooses each problem's workflow, and plays its episodes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ding_llm._core.failures import FailureWatch
from ding_llm._core.log import Reminder
from ding_llm._core.plugins import Registry, accepted
from ding_llm.config import ConfigLike, load_config
from ding_llm.config.schema import WorkflowEntry
from ding_llm.data import Experience, Problem
from ding_llm.data.columns import normal
from ding_llm.data.problems import seed_of
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError, one_of
from ding_llm.model.source import ModelSource
from ding_llm.rollout.engine import Engine

from .driver import Driver, Workflow
from .env_loop import EnvLoop
from .episode import Episode
from .single_turn import single_turn
from .tool_loop import ToolLoop

WORKFLOW = Registry("workflow")
_BUILT_IN = ("single_turn", "env", "tools")
_TOOLS = Registry("tool")
# Failures that do not cost the episode, by their key in its `info`.
_NOTED = {
    "tool_error": "A tool call failed in %d of %d episodes, and the model was told so. The last: %s",
    "close_error": "The environment failed to close in %d of %d episodes, which keep their returns. The last: %s",
}


def workflow_names(*more: str) -> list[str]:
    """All that a row may name. Never a path: data must not choose code to run."""
    return [*_BUILT_IN, *WORKFLOW, *more]


@dataclass(eq=False)
class _Plan:
    play: Workflow | None
    """None: one reply, which needs no episode around it."""
    may_score: bool
    needs_prompt: bool
    uses_seed: bool
    watch: FailureWatch


class Workflows:
    """`env`, `tools` and `workflow` take the place of the config's keys. A problem's own settings come before both."""

    def __init__(
        self,
        cfg: ConfigLike,
        env: Any = None,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        workflow: Callable[..., Any] | str | None = None,
    ) -> None:
        self._cfg = load_config(cfg)
        given = {"env": env, "tools": tools, "workflow": workflow}
        self._defaults = self._cfg.workflow_settings() | {
            key: value for key, value in given.items() if value is not None
        }
        self._plans: dict[str, _Plan] = {}
        self._reminder = Reminder()
        self._idle = not self._defaults and not self._cfg.data.workflow_key
        entries = [
            {},
            *(each.workflow_settings() for each in (*self._cfg.data.tasksets, *self._cfg.workflows.values())),
        ]
        self.may_score = any([self._plan(each).may_score for each in entries])  # noqa: C419  # Builds, so checks, all.
        """Whether any episodes may bring their own rewards."""

    def as_argument(self) -> dict[str, Any]:
        """For `policy.rollout`. A policy that knows only single replies is not bothered with it."""
        return {} if self._idle else {"workflows": self}

    def check(self, problems: Sequence[Problem]) -> list[Problem]:
        """Refuse problems that cannot be attempted, and return those which only a reward function can score."""
        return [each for each in problems if not self._plan_of(each).may_score]

    def run(
        self,
        source: ModelSource,
        engine: Engine,
        problems: Sequence[Problem],
        samples: int,
        temperature: float,
        max_new_tokens: int,
    ) -> list[Experience]:
        """`samples` episodes of each problem, with the rows of a group side by side."""
        cfg, plans = self._cfg, list(map(self._plan_of, problems))
        simple = [problem for problem, plan in zip(problems, plans, strict=True) if plan.play is None]
        replies = iter(single_turn(cfg, source, engine, simple, samples, temperature, max_new_tokens))
        groups = [
            [Episode(cfg, source, problem, sample, temperature, max_new_tokens) for sample in range(samples)]
            if plan.play
            else []
            for problem, plan in zip(problems, plans, strict=True)
        ]
        played = [(each, plan) for group, plan in zip(groups, plans, strict=True) for each in group]
        Driver(cfg.rollout, engine, [(each, plan.play) for each, plan in played if plan.play]).run()
        rows: list[Experience] = []
        for group, plan in zip(groups, plans, strict=True):
            if not group:
                rows += [next(replies) for _ in range(samples)]
            elif isinstance(plan.play, EnvLoop):
                rows += self._grouped_by_start(group)
            else:
                rows += [row for episode in group for row in episode._rows()]
        self._report(played, len(problems) * samples)
        return rows

    def _report(self, played: list[tuple[Episode, _Plan]], total: int) -> None:
        shares = defaultdict(list)
        for episode, plan in played:
            shares[plan].append(episode)
        for plan, episodes in shares.items():
            errors = [each._error for each in episodes if each._error]
            for each in episodes:
                if not each._error and not each._turns:
                    errors.append(
                        InputError(
                            f"{each.problem.where}: the episode ended ({each._ended}) before its first reply. "
                            "Shorten its opening, or raise rollout.max_episode_tokens or rollout.episode_timeout_s."
                        )
                    )
            plan.watch.record(errors, len(episodes), len(episodes) == total)
        for key, message in _NOTED.items():
            if noted := [each.info[key] for each, _ in played if key in each.info]:
                self._reminder.warn(message, len(noted), len(played), noted[-1])

    def _grouped_by_start(self, episodes: list[Episode]) -> list[Experience]:
        """Returns can be compared only from the same start, so each further start gets a group of its own."""
        starts: dict[tuple[int, ...], int] = {}
        rows: defaultdict[int, list[Experience]] = defaultdict(list)
        for episode in episodes:
            number = starts.setdefault(tuple(episode._turns[0].request.prompt), len(starts)) if episode._turns else 0
            for row in episode._rows():
                row.group = f"{row.group}/{number}" if number else row.group
                rows[number].append(row)
        if len(starts) > 1:
            self._reminder.warn(
                "The %d episodes of a problem began in %d ways, and only those that began alike are compared. "
                "Let the environment's start depend only on the seed that reset is given.",
                len(episodes),
                len(starts),
            )
        return [row for group in rows.values() for row in group]

    def _plan_of(self, problem: Problem) -> _Plan:
        own = {key: value for key, value in (problem.settings or {}).items() if key in WorkflowEntry.model_fields}
        key, row = self._cfg.data.workflow_key, problem.row
        if key and (named := str(row.get(key) or row.get(normal(key)) or "").strip()):
            one_of(f"workflow in {problem.where}:", named, workflow_names(*self._cfg.workflows))
            if named in self._cfg.workflows:
                own = self._cfg.workflows[named].workflow_settings() or {"workflow": "single_turn"}
            else:
                own["workflow"] = named
        plan = self._plan(own)
        if plan.needs_prompt and not problem.prompt:
            raise InputError(
                f"{problem.where} has no prompt. Set data.prompt_key to the column that holds it. "
                "If an environment is to give it, set env, or pass env= to the collector."
            )
        if plan.uses_seed:
            seed_of(row, problem.where)
        return plan

    def _plan(self, own: dict[str, Any]) -> _Plan:
        if (key := repr(own)) not in self._plans:
            # Whoever names an environment or tools describes the whole workflow. A name alone picks among the defaults.
            whole = own.keys() & {"env", "tools"}
            inherited = {k: v for k, v in self._defaults.items() if k != "workflow_args" or "workflow" not in own}
            self._plans[key] = self._build(
                own if whole else inherited | own, key, strict=bool(whole) or "workflow" not in own
            )
        return self._plans[key]

    def _build(self, settings: dict[str, Any], key: str, strict: bool) -> _Plan:
        env = EnvMaker(settings["env"], settings.get("env_args", {})) if "env" in settings else None
        tools = [_TOOLS.get(each) if isinstance(each, str) else each for each in settings.get("tools", [])]
        name = settings.get("workflow") or (
            "env" if env and env.has_steps else "tools" if env or tools else "single_turn"
        )
        play: Any = None
        uses, may_score = set[str](), True
        if name == "single_turn":
            may_score = False
        elif name == "env" and env:
            play, uses = EnvLoop(env), {"env", "env_args"}
        elif name == "tools" and (tools or env):
            env = env if strict or (env and not env.has_steps) else None
            play, uses, may_score = ToolLoop(tools, env), {"env", "env_args", "tools"}, env is not None
        elif name in _BUILT_IN:
            raise InputError(f"The workflow {name} has nothing to work with. Set {name}.")
        else:
            play, uses = _own_workflow(name, settings.get("workflow_args", {}), env, tools)
        label = name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
        idle = settings.keys() - uses - {"workflow"} | ({"env_args"} & settings.keys() if env is None else set())
        if strict and idle and not self._cfg.data.workflow_key:
            raise InputError(f"{min(idle)} has no effect on the workflow {label}. Unset it, or change the workflow.")
        who = {"env": "The environment", "tools": "The tool loop"}.get(label, f"The workflow {label}")
        watch = FailureWatch(who, "episodes", self._cfg.max_failed_steps, key)
        return _Plan(play, may_score, not may_score, env is not None and "env" in uses, watch)


def _own_workflow(name: Any, args: dict[str, Any], env: EnvMaker | None, tools: list[Any]) -> tuple[Any, set[str]]:
    """The function with its arguments, and the settings that it takes."""
    fn = WORKFLOW.build(name, args) if isinstance(name, str) else partial(name, **args) if callable(name) else name
    inner = fn.func if isinstance(fn, partial) else fn
    if not any(inspect.iscoroutinefunction(each) for each in (inner, type(inner).__call__)):
        raise InputError(f"A workflow is an `async def` of an episode, unlike {inner!r:.60}.")
    offered = {"env": env and (env.text_env if env.has_steps else env), "tools": tools}
    given = accepted(fn, {key: value for key, value in offered.items() if value})
    return partial(fn, **given), {"workflow_args", *given, *(["env_args"] if "env" in given else [])}
