"""Middleware that score the policy on held-out data."""

from dataclasses import replace
from math import inf
from statistics import fmean, pstdev
from typing import Any

from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Experience
from ding_llm.data.batch import as_batch
from ding_llm.data.problems import ProblemSource, configured_rows, to_problems
from ding_llm.data.sources import Part, Rows
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OfflineRLContext, Role, task
from ding_llm.log import logger
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.scorer import RewardFn, Scorer

from .fetchers import fitting_problems
from .offline import encode_rows


class _Evaluator(Middleware):
    """Evaluates when it first runs, every `eval.every` training iterations, and when the run ends."""

    roles = (Role.EVALUATOR,)
    writes = ("eval_value", "eval_output")
    _cfg: Config

    def __call__(self, ctx: Any) -> None:
        if ctx.last_eval_iter < 0 or ctx.train_iter - ctx.last_eval_iter >= (self._cfg.eval.every or inf):
            self._run(ctx)

    def on_finish(self, ctx: Any) -> None:
        if ctx.train_iter != ctx.last_eval_iter:
            self._run(ctx)

    def _run(self, ctx: Any) -> None:
        ctx.eval_value = self._evaluate(ctx)
        ctx.last_eval_iter = ctx.train_iter
        if ctx.eval_value > -inf:
            ctx.last_eval_value = ctx.eval_value
            _log(ctx)
        task.notify("on_evaluation", ctx)
        stop_value = self._cfg.eval.stop_value
        if stop_value is not None and ctx.eval_value >= stop_value and ctx.train_iter > 0:
            task.finish = True

    def _evaluate(self, ctx: Any) -> float:
        """Set `ctx.eval_output` and return the score, of which more is better; -inf if there is none."""
        raise NotImplementedError


class offline_evaluator(_Evaluator):
    """Computes the policy's loss on held-out examples or pairs, by default `eval.path`. The score is minus the loss."""

    def __init__(self, cfg: ConfigLike, policy: LLMPolicy, dataset: ProblemSource | None = None) -> None:
        self._cfg, self._policy = load_config(cfg), policy
        self._rows = encode_rows(self._cfg, *_held_out(self._cfg, dataset))

    def _evaluate(self, ctx: Any) -> float:
        rows = self._rows[: self._cfg.eval.max_problems]
        metrics = self._policy.evaluate(as_batch(rows, ctx.total_step))
        loss: float = metrics.pop("total_loss")
        counts = {"rows": len(rows), "dropped_rows": self._rows.dropped, "truncated_rows": self._rows.truncated}
        ctx.eval_output = metrics | {"loss": loss} | counts
        return -loss


class interaction_evaluator(_Evaluator):
    """Scores replies to held-out problems: at the start, every `eval.every` training iterations, and at the end.

    `env` is the problems, by default `eval.path`. The seeds are the same each time, so two scores differ only by
    what was learned.
    """

    def __init__(
        self,
        cfg: ConfigLike,
        policy: LLMPolicy,
        env: ProblemSource | None = None,
        *,
        reward: RewardFn | str | None = None,
    ) -> None:
        self._cfg, self._policy = load_config(cfg), policy
        settings = self._cfg.eval
        if not settings.samples_per_prompt and not settings.greedy:
            raise InputError("An evaluation needs replies. Set eval.samples_per_prompt above 0, or eval.greedy=true.")
        problems = to_problems(self._cfg.data, *_held_out(self._cfg, env))[: settings.max_problems]
        self._scorer = Scorer(self._cfg, reward)
        self._scorer.check(problems)
        self._problems = [replace(each, draw=0) for each in fitting_problems(self._cfg, problems)]

    def _evaluate(self, ctx: Any) -> float:
        settings = self._cfg.eval
        sampled = self._scored(ctx, settings.samples_per_prompt, self._cfg.rollout.temperature)
        greedy = self._scored(ctx, int(settings.greedy), 0.0)
        returns, greedy_returns = _returns(sampled or greedy), _returns(greedy)
        ctx.eval_output = {
            "episode_return": returns,
            "reward": fmean(returns) if returns else None,
            "greedy_reward": fmean(greedy_returns) if greedy_returns else None,
            "samples": len(sampled + greedy),
            "unscored": sum(not each.scored for each in sampled + greedy),
            "truncated": sum(each.truncated for each in sampled + greedy),
            "sampled": sampled,
            "greedy": greedy,
        }
        if ctx.eval_output["unscored"]:
            logger.warning(
                "%(unscored)d of %(samples)d evaluation replies have no score and are left out.", ctx.eval_output
            )
        if not returns:
            return -inf
        ctx.eval_value_min, ctx.eval_value_max, ctx.eval_value_std = min(returns), max(returns), pstdev(returns)
        return fmean(returns)

    def _scored(self, ctx: Any, samples: int, temperature: float) -> list[Experience]:
        limit = self._cfg.rollout.max_new_tokens
        experiences = self._policy.rollout(self._problems, samples, temperature, limit) if samples else []
        self._scorer.score(experiences, ctx.train_iter)
        return experiences


def _held_out(cfg: Config, given: ProblemSource | None) -> tuple[str, Rows]:
    settings = cfg.eval
    if given is not None:
        return configured_rows(cfg.data, given, Part(default_split="test"))
    if settings.path is None and not (settings.split and cfg.data.path):
        raise InputError("There is nothing to evaluate on. Set eval.path, or eval.split for a part of data.path.")
    subset = settings.subset or (None if settings.path else cfg.data.subset)
    return configured_rows(cfg.data, settings.path or cfg.data.path, Part(settings.split, subset, "test"))


def _returns(experiences: list[Experience]) -> list[float]:
    return [each.reward for each in experiences if each.reward is not None]


def _log(ctx: Any) -> None:
    if isinstance(ctx, OfflineRLContext):
        logger.info("Evaluation: Train Iter(%d) Eval Return(%.3f)", ctx.train_iter, ctx.eval_value)
    else:
        logger.info(
            "Evaluation: Train Iter(%d) Env Step(%d) Episode Return(%.3f)", ctx.train_iter, ctx.env_step, ctx.eval_value
        )
