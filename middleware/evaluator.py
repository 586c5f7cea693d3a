"""Middleware that score the policy on held-out data."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from math import inf
from statistics import fmean, pstdev
from typing import Any

from ding_llm._core.failures import one_step
from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm._core.plugins import accepted
from ding_llm._core.signals import interruptible
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Experience, Problem, group_experiences
from ding_llm.data.batch import as_batch
from ding_llm.data.chat.messages import text_of
from ding_llm.data.episodes import last_rows
from ding_llm.data.fingerprint import fingerprint
from ding_llm.data.layouts import Sample
from ding_llm.data.loading import may_lack_prompts
from ding_llm.data.offline import OfflineDataset
from ding_llm.data.overlap import HeldOut
from ding_llm.data.problems import ProblemSource
from ding_llm.display.eval_table import training_data_note
from ding_llm.display.objects import attach_tokenizer
from ding_llm.distributed.collect_ahead import collectors_of
from ding_llm.distributed.collectors import Collectors
from ding_llm.distributed.evaluation_jobs import EvaluationJob
from ding_llm.distributed.evaluator import RemoteEvaluation
from ding_llm.distributed.failures import FailureTally
from ding_llm.envs.making import is_env
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, OfflineRLContext, RLContext, Role, task
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.scorer import Reward, Scorer
from ding_llm.rollout import ToolEntry, Workflows
from ding_llm.rollout.metrics import reward_metrics
from ding_llm.rollout.options import CONTROLS, controls_for
from ding_llm.runs.intervals import summarise
from ding_llm.runs.problem_scores import SetScores, problem_entry, set_entry

from .fetchers import check_tokenizer, fitting_problems, tokenizer_id_of
from .held_out import held_out_rows, held_out_sets
from .offline import encode_rows


class _Evaluator(Middleware):
    """Evaluates when it first runs, every `eval.every` training iterations, and when the run ends."""

    roles = (Role.EVALUATOR,)
    writes = ("eval_value", "eval_output")
    _cfg: Config
    _remote: RemoteEvaluation | None = None
    _held_out: dict[str, HeldOut]
    """The rows of each set, by its name."""
    _fingerprint: str
    state_is_optional = True
    _trained: frozenset[tuple[str, int]] = frozenset()
    """The set and the position of each row that is training data."""
    _compared: frozenset[int] = frozenset()

    def compare_with(self, training_data: Iterable[Any]) -> None:
        """Count the problems, examples or pairs that are in `training_data` too, as `in_training_data`."""
        if id(training_data) in self._compared:  # Fetchers name their data at each evaluation.
            return
        self._compared |= {id(training_data)}
        items = training_data.samples if isinstance(training_data, OfflineDataset) else training_data
        trained = [item for item in items if isinstance(item, Problem | Sample)]
        self._trained |= {(name, index) for name, rows in self._held_out.items() for index in rows.found_in(trained)}

    def __call__(self, ctx: RLContext) -> None:
        began = time.perf_counter()
        self._receive(ctx, wait=False)
        if ctx.last_eval_iter < 0 or ctx.train_iter - ctx.last_eval_iter >= (self._cfg.eval.every or inf):
            self._run(ctx)
            # The step's time less this is the time of training, by which runs are compared.
            earlier = ctx.info_for_logging.get("eval_time", 0.0)
            ctx.info_for_logging["eval_time"] = earlier + time.perf_counter() - began

    def on_finish(self, ctx: RLContext) -> None:  # type: ignore[override]
        if ctx.train_iter != ctx.last_eval_iter:
            self._run(ctx)
        self._receive(ctx, wait=True)
        if task.status.resumed and not ctx.eval_output:  # It is logged already, but what follows the run may read it.
            ctx.eval_value = self.evaluate(ctx)
            self._label(ctx.eval_output)

    def around_run(self, ctx: Context) -> AbstractContextManager[Any]:
        if self._remote:
            self._remote.refresh()
        return super().around_run(ctx)

    def on_checkpoint(self, ctx: RLContext) -> None:  # type: ignore[override]
        try:
            self._receive(ctx, wait=True)
        except BaseException:
            ctx.last_eval_iter = -1  # The resumed run makes up for the evaluation that was lost.
            raise

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise InputError(
                "The held-out data has changed since the checkpoint, so new scores could not be compared with the "
                "earlier ones. Use the same data, or begin a new run."
            )

    def _run(self, ctx: RLContext) -> None:
        if self._remote:
            self._receive(ctx, wait=True)
            self._remote.start(ctx)
            ctx.last_eval_iter = ctx.train_iter
        else:
            ctx.eval_value = self.evaluate(ctx)
            ctx.last_eval_iter = ctx.train_iter
            self._announce(ctx, ctx)

    def _receive(self, ctx: RLContext, wait: bool) -> None:
        if self._remote and (at_start := self._remote.finished(ctx, wait)):
            self._announce(ctx, at_start)

    def _announce(self, ctx: Context, at_start: Context) -> None:
        """Log an evaluation and call the hooks. `at_start` has the counters of when it began."""
        self._label(at_start.eval_output)
        if ctx.eval_value > -inf:
            ctx.last_eval_value = at_start.last_eval_value = ctx.eval_value
            _log(at_start)
        task.notify("on_evaluation", at_start)
        stop_value = self._cfg.eval.stop_value
        if stop_value is not None and ranking_score(at_start) >= stop_value and at_start.train_iter > 0:
            task.finish = True

    def _label(self, output: dict[str, Any]) -> None:
        task.notify("on_held_out", self)
        counts = {name: sum(name == found for found, _ in self._trained) for name in self._held_out}
        output["in_training_data"] = sum(counts.values())
        output.update({f"{name}/in_training_data": count for name, count in counts.items() if name})

    def _per_problem(self, sets: list[dict[str, Any]]) -> dict[str, Any]:
        """What `eval_scores.jsonl` gets of an evaluation."""
        return {"seed": self._cfg.seed, "fingerprint": self._fingerprint, "sets": sets}

    def evaluate(self, ctx: Context) -> float:
        """Set `ctx.eval_output` and return the score, of which more is better; -inf if there is none."""
        raise NotImplementedError


def ranking_score(ctx: Context) -> float:
    """The score by which evaluations are compared. A model must not gain from replies that cannot be scored."""
    output = getattr(ctx, "eval_output", None)
    floor = output.get("reward_floor") if isinstance(output, Mapping) and output.get("unscored") else None
    score: float = ctx.eval_value if floor is None else min(ctx.eval_value, floor)
    return score


class offline_evaluator(_Evaluator):
    """Computes the policy's loss on held-out examples or pairs, by default `eval.path`. The score is minus the loss.

    For a policy that was loaded after its training, `reference` is the one that the training began with.
    """

    def __init__(
        self,
        cfg: ConfigLike,
        policy: LLMPolicy,
        dataset: ProblemSource | None = None,
        *,
        reference: LLMPolicy | None = None,
    ) -> None:
        self._cfg = load_config(cfg)
        self.policy = policy
        self._reference = reference
        self._rows = encode_rows(self._cfg, *held_out_rows(self._cfg, dataset))
        check_tokenizer(policy, self, self._rows.tokenizer_id)
        self._held_out = {"": HeldOut(self._rows.samples[: self._cfg.eval.max_problems])}
        self._fingerprint = fingerprint(self._rows[: self._cfg.eval.max_problems])

    def evaluate(self, ctx: Context) -> float:
        rows = self._rows[: self._cfg.eval.max_problems]
        if self._reference is not None:
            experiences = [experience for row in rows for experience in row]
            for experience, logprobs in zip(experiences, self._reference.reference_logprobs(experiences), strict=True):
                experience.extras["ref_logprob"] = logprobs
            self._reference = None
        metrics = self.policy.evaluate(as_batch(rows, ctx.total_step))
        loss: float = metrics.pop("total_loss")
        counts = {"rows": len(rows), "dropped_rows": self._rows.dropped, "truncated_rows": self._rows.truncated}
        # A loss is a function of the whole batch, so no row has a score of its own.
        ctx.eval_output = metrics | {"loss": loss, "per_problem": self._per_problem([])} | counts
        return -loss


class interaction_evaluator(_Evaluator):
    """Scores the policy on held-out problems: at the start, every `eval.every` training iterations, and at the end.

    `env` is the problems, by default those of `eval.*`; or an environment, to play on held-out seeds. `sets` gives
    problems by name: several sets, or the rows for an environment. The seeds are the same each time, so two scores
    differ only by what was learned. If the chain has collectors, and there is no `distributed.evaluator`, they sample.
    """

    def __init__(
        self,
        cfg: ConfigLike,
        policy: LLMPolicy,
        env: Any = None,
        *,
        reward: Reward | None = None,
        sets: Mapping[str, ProblemSource] | None = None,
        tools: Sequence[ToolEntry] | None = None,
        workflow: Callable[..., Any] | str | None = None,
        agent: Callable[..., Any] | str | None = None,
    ) -> None:
        self._cfg = load_config(cfg)
        self.policy = policy
        settings = self._cfg.eval
        plays = env is not None and is_env(env)
        if not settings.samples_per_prompt and not settings.greedy:
            raise InputError("An evaluation needs replies. Set eval.samples_per_prompt above 0, or eval.greedy=true.")
        if env is not None and not plays and sets:
            raise InputError("The evaluator was given both problems and `sets`. Make the first one of the sets.")
        self._workflows = Workflows(self._cfg, env if plays else None, tools, workflow, agent)
        self._scorer = Scorer(self._cfg, reward)
        sources = sets or ({} if env is None or plays else {"": env})
        self._sets = {}
        for name, problems in held_out_sets(self._cfg, sources, plays or bool(self._cfg.env)).items():
            problems = problems[: settings.max_problems]
            self._scorer.check(problems, self._workflows.check(problems), evaluating=True)
            self._sets[name] = [replace(problem, draw=0) for problem in fitting_problems(self._cfg, problems)]
        if self._cfg.data.max_prompt_tokens:
            check_tokenizer(policy, self, tokenizer_id_of(self._cfg))
        reads_rows = plays or bool(workflow or agent) or may_lack_prompts(self._cfg)
        self._held_out = {name: HeldOut(problems, reads_rows) for name, problems in self._sets.items()}
        self._fingerprint = fingerprint(self._sets.values())
        self._entries = {name: list(map(_entry_of, problems)) for name, problems in self._sets.items()}
        scorers = [env, *self._scorer.functions] if plays else self._scorer.functions
        self._scored_by = [scorer if isinstance(scorer, str) else name_of(scorer) for scorer in scorers]
        self._collector_failures = FailureTally()
        if self._cfg.distributed.evaluator:
            # A copy that has no remote of its own goes to the other process.
            self._remote = RemoteEvaluation(self._cfg, policy, copy.copy(self))

    def load_reward_models(self) -> None:
        self._scorer.load_models()

    def close(self) -> None:
        self._scorer.close()
        self._workflows.close()
        if self._remote:
            self._remote.close()

    def evaluate(self, ctx: Context) -> float:
        collectors = collectors_of(self.policy)
        if collectors:
            collectors.publish_for_evaluation()
        else:
            self.load_reward_models()  # Before the engine takes the memory that is left.
        with one_step():
            outputs = {name: self._evaluate_set(ctx, problems, collectors) for name, problems in self._sets.items()}
        ctx.eval_output = next(iter(outputs.values())) if len(outputs) == 1 else _overall(list(outputs.values()))
        for name, output in outputs.items():
            ctx.eval_output = ctx.eval_output | {f"{name}/{key}": value for key, value in output.items() if name}
        sets = [self._set_entry(name, output["sampled"] or output["greedy"]) for name, output in outputs.items()]
        ctx.eval_output["per_problem"] = self._per_problem(sets)
        if ctx.eval_output["unscored"]:
            logger.warning(
                "%(unscored)d of %(samples)d evaluation replies have no score and are left out.", ctx.eval_output
            )
        if ctx.eval_output["reward"] is None:
            return -inf
        returns = ctx.eval_output["episode_return"]
        ctx.eval_value_min = min(returns)
        ctx.eval_value_max = max(returns)
        ctx.eval_value_std = pstdev(returns)
        return float(ctx.eval_output["reward"])

    def _evaluate_set(self, ctx: Context, problems: list[Problem], collectors: Collectors | None) -> dict[str, Any]:
        settings = self._cfg.eval
        temperature = self._cfg.rollout.temperature if settings.temperature is None else settings.temperature
        sampled, logged = self._scored(ctx, problems, settings.samples_per_prompt, temperature, collectors)
        greedy, greedy_logged = self._scored(ctx, problems, int(settings.greedy), 0.0, collectors)
        main = last_rows(sampled or greedy)
        both = last_rows(sampled + greedy)
        greedy_returns = _returns(greedy)
        estimates = summarise(
            list(map(_returns, group_experiences(main))), settings.samples_per_prompt or 1, settings.pass_threshold
        )
        return {
            **{f"rewards/{name}": value for name, value in (logged if sampled else greedy_logged).items()},
            **reward_metrics(main),
            "reward_floor": _floor(main),
            "episode_return": _returns(main),
            "greedy_reward": fmean(greedy_returns) if greedy_returns else None,
            **{
                name + suffix: value
                for name, estimate in estimates.items()
                for suffix, value in zip(("", "_low", "_high"), estimate, strict=True)
            },
            "problems": len(problems),
            "samples": len(both),
            "unscored": sum(not row.scored for row in both),
            "failed_rewards": sum("reward_error" in row.info for row in both),
            "truncated": sum(row.truncated for row in both),
            "sampled": sampled,
            "greedy": greedy,
        }

    def _set_entry(self, name: str, replies: list[Experience]) -> dict[str, Any]:
        """Each problem's rewards, for `eval_scores.jsonl`."""
        problems = self._sets[name]
        episodes: dict[int, list[Experience]] = {problem.index: [] for problem in problems}
        for episode in last_rows(replies):
            if episode.problem and episode.problem.index in episodes:
                episodes[episode.problem.index].append(episode)
        groups = [episodes[problem.index] for problem in problems]
        rewards = [[episode.reward if episode.scored else None for episode in group] for group in groups]
        texts = [group[0].completion if group else "" for group in groups]
        # A set that has its own reward or environment names that in the config.
        is_in_config = all({"reward_fn", "env"} & (problem.settings or {}).keys() for problem in problems)
        return set_entry(name, SetScores(self._entries[name], rewards, texts, [] if is_in_config else self._scored_by))

    def _scored(
        self, ctx: Context, problems: list[Problem], samples: int, temperature: float, collectors: Collectors | None
    ) -> tuple[list[Experience], dict[str, float]]:
        limit = self._cfg.eval.max_new_tokens or self._cfg.rollout.max_new_tokens
        options = self._rollout_options()
        if not samples:
            experiences = []
        elif collectors is None:
            experiences = self.policy.rollout(problems, samples, temperature, limit, **options)
        else:
            # A reward may read an episode's environment, which stays in its collector.
            scorer = self._scorer if self._workflows.give_environments(problems) else None
            job = EvaluationJob(self.policy, problems, (samples, temperature, limit), options, scorer, ctx.train_iter)
            with interruptible():
                experiences, logged = collectors.evaluate(job, self._collector_failures)
            attach_tokenizer(experiences, self.policy.tokenizer)
            if scorer:
                return experiences, logged
        with interruptible():
            return experiences, self._scorer.score(experiences, ctx.train_iter)

    def _rollout_options(self) -> dict[str, Any]:
        """The keywords of `policy.rollout`. A user's own policy gets only those that it takes, or that were set."""
        settings = self._cfg.eval
        own = settings.model_dump(include=set(CONTROLS), exclude_none=True)
        return {
            **accepted(self.policy.rollout, {"seed": settings.seed, "for_training": False}),
            **settings.model_dump(include={"seed"}, exclude_defaults=True),
            **controls_for(self.policy, self._cfg.rollout.model_dump() | own),
            **self._workflows.as_argument(),
        }


def _entry_of(problem: Problem) -> dict[str, Any]:
    """A problem's identity, and its last message; for one without a prompt, such as a seed, its row."""
    prompt = problem.prompt
    text = text_of(prompt[-1].get("content")) if prompt and isinstance(prompt, list) else str(prompt or problem.row)
    return problem_entry(fingerprint([problem]), text, problem.answer)


def _overall(outputs: list[dict[str, Any]]) -> dict[str, Any]:
    """The result over all sets, which weigh the same. If one has no score, there is no mean."""
    means = {name: [output[name] for output in outputs] for name in ("reward", "reward_floor", "greedy_reward")}
    counts = ("problems", "samples", "unscored", "failed_rewards", "truncated")
    return {
        **{name: None if None in values else fmean(values) for name, values in means.items()},
        **{name: sum(output[name] for output in outputs) for name in counts},
        **{
            name: [item for output in outputs for item in output[name]]
            for name in ("episode_return", "sampled", "greedy")
        },
    }


def _floor(episodes: list[Experience]) -> float | None:
    """The mean reward if each unscored episode had got 0, or the lowest reward if that is less."""
    if not (returns := _returns(episodes)):
        return None
    return fmean(returns + [min(0.0, *returns)] * (len(episodes) - len(returns)))


def _returns(experiences: list[Experience]) -> list[float]:
    return [row.reward for row in last_rows(experiences) if row.reward is not None]


def _log(ctx: Context) -> None:
    if isinstance(ctx, OfflineRLContext):
        line = f"Train Iter({ctx.train_iter}) Eval Return({ctx.eval_value:.3f})"
    else:
        line = f"Train Iter({ctx.train_iter}) Env Step({ctx.env_step}) Episode Return({ctx.eval_value:.3f})"
    logger.info("Evaluation: %s%s", line, training_data_note(ctx.eval_output))
