"""Chooses each problem's workflow, and plays its episodes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ding_llm._core.log import Reminder
from ding_llm.config import ConfigLike, load_config
from ding_llm.config.schema import WorkflowEntry
from ding_llm.data import Experience, Problem
from ding_llm.data.columns import normal
from ding_llm.data.problems import seed_of
from ding_llm.errors import InputError, one_of
from ding_llm.model.source import ModelSource
from ding_llm.rollout.engine import Engine
from ding_llm.rollout.options import Sampling

from .driver import Driver
from .env_loop import EnvLoop
from .episode import Episode
from .openenv_loop import OpenEnvLoop
from .plan import BUILT_IN, WORKFLOW, Plan, build_plan
from .runner import EpisodeRunner
from .single_turn import single_turn
from .tool_loop import ToolLoop
from .toolbox import ToolEntry

# Failures that do not cost the episode, by their key in its `info`.
_MINOR_FAILURES = {
    "tool_error": "A tool call failed in %d of %d episodes, and the model was told so. The last: %s",
    "close_error": "The environment failed to close in %d of %d episodes, which keep their returns. The last: %s",
    "refused_call": "The endpoint refused a call of the agent in %d of %d episodes. The last: %s",
    "ended_on": "The agent failed after meeting a limit in %d of %d episodes, which count as truncated. The last: %s",
    "blocked_loop": (
        "An async agent blocked the event loop, so %d of %d episodes started again. Await slow work, or make the agent "
        "a plain function. It was here:\n%s"
    ),
}


def workflow_names(*more: str) -> list[str]:
    """All the workflows that a row may name. Never a path: data must not choose code to run."""
    return list(dict.fromkeys([*BUILT_IN, *WORKFLOW, *more]))


class Workflows:
    """The ways in which a run attempts its problems.

    The arguments take the place of the config's keys. A problem's own settings come before both.
    """

    def __init__(
        self,
        cfg: ConfigLike,
        env: Any = None,
        tools: Sequence[ToolEntry] | None = None,
        workflow: Callable[..., Any] | str | None = None,
        agent: Callable[..., Any] | str | None = None,
    ) -> None:
        self._cfg = load_config(cfg)
        given = {"env": env, "tools": tools, "workflow": workflow, "agent": agent}
        self._defaults = self._cfg.workflow_settings() | {
            key: value for key, value in given.items() if value is not None
        }
        self._plans: dict[str, Plan] = {}
        self._reminder = Reminder()
        entries = [*self._cfg.data.tasksets, *self._cfg.workflows.values()]
        # All are built now, so that a mistake shows before the model loads.
        plans = [self._plan({}), *(self._plan(entry.workflow_settings()) for entry in entries)]
        self.may_score = any(plan.may_score for plan in plans)
        """Whether any episodes may bring their own rewards."""

    def as_argument(self) -> dict[str, Any]:
        """This object as a keyword of `policy.rollout`; none if it sets nothing, as a user's policy may not take it."""
        return {"workflows": self} if self._defaults or self._cfg.data.workflow_key else {}

    def check(self, problems: Sequence[Problem]) -> list[Problem]:
        """Refuse problems that cannot be attempted, and return those which only a reward function can score."""
        return [problem for problem in problems if not self._plan_of(problem).may_score]

    def give_environments(self, problems: Sequence[Problem]) -> bool:
        """Whether the episodes of any of these leave an environment, which rewards get among their `environments`."""
        plans = map(self._plan_of, problems)
        return any(isinstance(plan.workflow, ToolLoop) and plan.may_score for plan in plans)

    def run(
        self, source: ModelSource, engine: Engine, problems: Sequence[Problem], sampling: Sampling
    ) -> list[Experience]:
        """Play a group of episodes for each problem, and return their rows with those of a group side by side."""
        cfg = self._cfg
        samples = sampling.samples_per_prompt
        planned = [(problem, self._plan_of(problem)) for problem in problems]
        single = [problem for problem, plan in planned if plan.workflow is None]
        replies = iter(single_turn(cfg, source, engine, single, sampling))

        groups: list[tuple[Plan, list[Episode]]] = []
        for problem, plan in planned:
            group = []
            if plan.workflow:
                for sample in range(samples):
                    group.append(Episode(EpisodeRunner(cfg, source, problem, sample, sampling, plan.returns_reward)))
            groups.append((plan, group))
        to_play = [(episode, plan.workflow) for plan, group in groups if plan.workflow for episode in group]
        limits = [plan.max_episodes for plan, _ in groups if plan.max_episodes]
        Driver(cfg.rollout, engine, to_play, min([cfg.rollout.max_concurrent_episodes, *limits])).run()

        rows: list[Experience] = []
        for plan, group in groups:
            if plan.workflow is None:
                rows += [next(replies) for _ in range(samples)]
            elif isinstance(plan.workflow, EnvLoop | OpenEnvLoop):
                rows += self._rows_grouped_by_start(group)
            else:
                rows += [row for episode in group for row in _rows(episode)]
        self._report_failures(groups, attempts=len(problems) * samples)
        return rows

    def close(self) -> None:
        """End the MCP servers that episodes share."""
        for plan in self._plans.values():
            plan.toolbox.close()

    def _rows_grouped_by_start(self, episodes: list[Episode]) -> list[Experience]:
        """The rows of one problem, with a group for each start, as returns can be compared only from the same one."""
        starts: dict[tuple[int, ...], int] = {}
        rows: defaultdict[int, list[Experience]] = defaultdict(list)
        for episode in episodes:
            turns = episode.runner.turns
            number = starts.setdefault(tuple(turns[0].request.prompt), len(starts)) if turns else 0
            for row in _rows(episode):
                if number:
                    row.group = f"{row.group}/{number}"
                rows[number].append(row)
        if len(starts) > 1:
            self._reminder.warn(
                "The %d episodes of a problem began in %d ways, and only those that began alike are compared. "
                "Let the environment's start depend only on the seed that reset is given.",
                len(episodes),
                len(starts),
            )
        return [row for group in rows.values() for row in group]

    def _report_failures(self, groups: list[tuple[Plan, list[Episode]]], attempts: int) -> None:
        by_plan: defaultdict[Plan, list[EpisodeRunner]] = defaultdict(list)
        for plan, group in groups:
            for episode in group:
                by_plan[plan].append(episode.runner)
        for plan, runners in by_plan.items():
            errors = [runner.error for runner in runners if runner.error]
            errors += [_no_reply_error(runner) for runner in runners if not runner.error and not runner.turns]
            plan.watch.record(errors, len(runners), whole_step=len(runners) == attempts)
        infos = [episode.info for _, group in groups for episode in group]
        for key, message in _MINOR_FAILURES.items():
            if failures := [info[key] for info in infos if key in info]:
                self._reminder.warn(message, len(failures), len(infos), failures[-1])

    def _plan_of(self, problem: Problem) -> Plan:
        """The plan of a problem, which is checked against it."""
        plan = self._plan(self._settings_of(problem))
        if not plan.may_score and not problem.prompt:
            raise InputError(
                f"{problem.where} has no prompt. Set data.prompt_key to the column that holds it. "
                "If an environment is to give it, set env, or pass env= to the collector."
            )
        if plan.uses_seed:
            seed_of(problem.row, problem.where)  # Refuses a bad one.
        return plan

    def _settings_of(self, problem: Problem) -> dict[str, Any]:
        """The workflow settings of a problem's taskset, or of the workflow that its row names."""
        own = {key: value for key, value in (problem.settings or {}).items() if key in WorkflowEntry.model_fields}
        column = self._cfg.data.workflow_key
        if not column:
            return own
        name = str(problem.row.get(column) or problem.row.get(normal(column)) or "").strip()
        if not name:
            return own
        one_of(f"workflow in {problem.where}:", name, workflow_names(*self._cfg.workflows))
        if name in self._cfg.workflows:
            return self._cfg.workflows[name].workflow_settings() or {"workflow": "single_turn"}
        return own | {"workflow": name}

    def _plan(self, own: dict[str, Any]) -> Plan:
        """The plan for some settings over the defaults, which is built once."""
        key = repr(own)
        if key not in self._plans:
            if own.keys() & {"env", "tools", "agent", "agent_command"}:  # These describe the whole workflow.
                settings, strict = own, True
            elif "workflow" in own:  # A name alone takes what it needs of the defaults.
                inherited = {name: value for name, value in self._defaults.items() if name != "workflow_args"}
                settings, strict = inherited | own, False
            else:
                settings, strict = self._defaults | own, True
            self._plans[key] = build_plan(self._cfg, settings, key, strict)
        return self._plans[key]


def _rows(episode: Episode) -> list[Experience]:
    return episode.runner.rows(episode.messages, episode.info)


def _no_reply_error(runner: EpisodeRunner) -> InputError:
    return InputError(
        f"{runner.problem.where}: the episode ended ({runner.end_reason}) before its first reply. "
        "Shorten its opening, or raise rollout.max_episode_tokens, rollout.max_turns or rollout.episode_timeout_s."
    )
