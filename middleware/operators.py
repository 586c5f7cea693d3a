"""Middleware that filter and reshape scored replies, and that tell a selector how they went."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ding_llm._core.log import Reminder
from ding_llm.buffer.factory import INPUT_TABLE, open_log
from ding_llm.buffer.operators import (
    ExperienceOperator,
    PassRateCalculator,
    close_operators,
    pipeline_metrics,
    run_operators,
)
from ding_llm.buffer.stores.store import as_items
from ding_llm.config import ConfigLike, load_config
from ding_llm.data.episodes import last_rows
from ding_llm.framework import Middleware, OnlineRLContext, Role
from ding_llm.framework.middleware import load_members_state, members_state

from .fetchers import problem_fetcher


class experience_operators(Middleware):
    """Runs operators on `ctx.trajectories`: by default `buffer.operators`, after saving to `buffer.input_save_path`.

    An operator is an `ExperienceOperator`, or a function `experiences -> (experiences, metrics)`.
    """

    roles = (Role.COLLECTOR,)
    reads = ("trajectories", "trajectories.reward")
    writes = ("trajectories",)

    def __init__(self, cfg: ConfigLike, operators: Sequence[Any] | None = None) -> None:
        settings = load_config(cfg).buffer
        self._log = open_log(settings.input_save_path, INPUT_TABLE) if settings.input_save_path else None
        self._operators = ExperienceOperator.create_operators(settings.operators) if operators is None else operators
        self._reminder = Reminder()

    def __call__(self, ctx: OnlineRLContext) -> None:
        given = ctx.trajectories
        if not given:
            return
        if self._log:
            self._log.offer(as_items(given))
        kept, metrics = run_operators(self._operators, given)
        ctx.trajectories = kept
        counts = {"experience_count": len(kept), "filtered_count": max(len(given) - len(kept), 0)}
        ctx.info_for_logging |= pipeline_metrics(metrics | counts)
        if not kept:
            self._reminder.warn("The operators dropped all %d replies of step %d.", len(given), ctx.total_step + 1)
        if skipped := metrics.get("shaping_skipped_count"):
            self._reminder.warn(
                "Reward shaping was skipped %d times: a stats_key is missing, or a divisor is 0.", skipped
            )

    def state_dict(self) -> dict[str, Any]:
        return {"operators": members_state(self._operators), "log": self._log.mark() if self._log else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._operators, state["operators"])
        if self._log and state["log"]:
            self._log.rewind(state["log"])

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(close_operators, self._operators)
            if self._log:
                closing.callback(self._log.disconnect)


class selector_feedback(Middleware):
    """Gives the selectors of a `problem_fetcher` the pass rates of all of `ctx.rollouts`, also the filtered ones."""

    roles = (Role.COLLECTOR,)
    reads = ("rollouts", "trajectories.reward")
    writes = ()

    def __init__(self, fetcher: problem_fetcher) -> None:
        self._fetcher = fetcher
        fetcher.gets_feedback = True

    def __call__(self, ctx: OnlineRLContext) -> None:
        if ctx.rollouts:
            _, metrics = PassRateCalculator().process(last_rows(ctx.rollouts))
            self._fetcher.scheduler.update(metrics)
            ctx.info_for_logging |= metrics
