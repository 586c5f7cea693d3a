"""Gives replies and episodes their rewards."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ding_llm._core.failures import NoScoreError, describe
from ding_llm._core.waits import waiting_for
from ding_llm.config import Config
from ding_llm.config.schema import RewardEntry, TasksetEntry
from ding_llm.data import Experience, Problem
from ding_llm.data.episodes import own_return, reward_after_truncation, split_episodes
from ding_llm.errors import InputError, one_of

from .calling import Caller
from .function import Function, RewardFn, Rows, Score
from .model import RewardModel
from .workers import Workers

Reward = RewardFn | str | Sequence[Any]
"""A function or its name; or a list of those, of (reward, weight), or of {name, weight, args}."""

# What scoring leaves in `info`, and removes before it scores again.
_SCORING_KEYS = ("raw_reward", "unshaped_reward", "reward_parts", "reward_error")
# The run itself reads these from `info`, so what a reward gives under such a name is kept as `<part>/<name>`.
_RESERVED = (
    *_SCORING_KEYS,
    *("model_version", "use_count", "messages", "env", "cut_off"),
    *("tool_calls", "tool_errors", "tool_error", "agent_calls"),
)


@dataclass(eq=False)
class _Part:
    """One function of a weighted sum."""

    label: str
    weight: float
    caller: Caller
    names: set[str] = field(default_factory=set)
    """Of all the metrics and notes that it has given."""


class Scorer:
    """Scores by the weighted sum of a reward's parts, plus what the environment gave. A problem may name its own."""

    def __init__(self, cfg: Config, reward: Reward | None = None) -> None:
        self._cfg = cfg
        self._reward = cfg.reward if reward is None else reward
        self._workers = Workers(cfg.reward_workers or 1)
        self._default_parts = self._build_parts("numeric" if self._reward is None else self._reward, {})
        self._other_parts: dict[str, tuple[_Part, ...]] = {}
        self.functions = [part.caller.function.fn for part in self._default_parts]
        self.fn = self.functions[0]

    def check(
        self, problems: Sequence[Problem], unrewarded: Sequence[Problem] | None = None, evaluating: bool = False
    ) -> None:
        """Refuse problems that their function cannot score, which needs no model.

        `unrewarded` are those that get no reward from an environment or workflow; by default, all.
        `evaluating`: their mean reward is to measure the model.
        """
        unrewarded_ids = set(map(id, problems if unrewarded is None else unrewarded))
        shares = defaultdict(list)
        for problem in problems:
            shares[self._parts_of(problem, rewarded=id(problem) not in unrewarded_ids)].append(problem)
        for parts, share in shares.items():
            for part in parts:
                part.caller.function.check(share)
            rankings = [part.caller.function.ranks for part in parts]
            if evaluating:
                if parts and all(rankings) and any(id(problem) in unrewarded_ids for problem in share):
                    raise InputError(
                        "A ranking's mean is 0.5 for any model, so it cannot evaluate one. Add another reward to the "
                        "list, or name the ranking only as the reward of a set in data.tasksets."
                    )
            elif any(rankings) and self._cfg.rollout.samples_per_prompt == 1 and not self._cfg.data.rollouts_path:
                raise InputError("A ranking needs several replies. Raise rollout.samples_per_prompt above 1.")

    def score(self, experiences: Sequence[Experience], train_iter: int = 0) -> dict[str, float]:
        """Set each `reward`, following `rollout.on_truncation`. Returns the metrics that the functions gave."""
        episodes = split_episodes(experiences)
        shares = defaultdict(list)  # The episodes that have the same parts.
        for rows in episodes:
            last = rows[-1]
            last.info = {key: value for key, value in last.info.items() if key not in _SCORING_KEYS}
            last.reward = None if last.failed else reward_after_truncation(self._cfg, last, None)
            if not last.failed and (not last.truncated or self._cfg.rollout.on_truncation == "score"):
                # The default reward is no stand-in for one that a limit kept a workflow from returning.
                rewarded = own_return(rows) is not None or "cut_off" in last.info
                shares[self._parts_of(last.problem, rewarded)].append(rows)
        metrics: dict[str, list[float]] = defaultdict(list)
        for parts, share in shares.items():
            self._score_share(parts, share, train_iter, len(shares) == 1, metrics)
        for *earlier, last in episodes:
            for row in earlier:
                row.reward = last.reward
                row.info = dict(last.info)
        return {name: fmean(values) for name, values in metrics.items()}

    def load_models(self, tasksets: Sequence[TasksetEntry] = ()) -> None:
        """Load the reward models now: its own, those of the problems that it has met, and those of the task sets."""
        for entry in tasksets:
            if isinstance(entry.reward, list) and any(part.name == "reward_model" for part in entry.reward):
                self._parts_of(Problem("", settings={"reward_fn": entry.model_dump()["reward"]}), rewarded=False)
        for parts in (self._default_parts, *self._other_parts.values()):
            for part in parts:
                if isinstance(part.caller.function.fn, RewardModel):
                    part.caller.function.fn.load()

    def close(self) -> None:
        """End the worker processes. A later call starts new ones."""
        self._workers.close()

    def _score_share(
        self,
        parts: Sequence[_Part],
        share: Sequence[Rows],
        train_iter: int,
        whole_step: bool,
        metrics: dict[str, list[float]],
    ) -> None:
        """Score episodes that have the same parts, and add what the functions measured to `metrics`."""
        values: list[dict[str, float | None]] = [{} for _ in share]
        results = {}
        for part in parts:
            part.caller.function.check([rows[-1].problem or Problem("") for rows in share])
            with waiting_for(f"the reward {part.label}"):
                scores = part.caller.score(share, train_iter)
            results[part] = scores
            part.names.update(name for score in scores for name in (*score.info, *dict(score.metrics)))
        for part, scores in results.items():
            taken = {name for other in parts if other is not part for name in other.names}
            renamed = {name: f"{part.label}/{name}" for name in taken.union(_RESERVED)}
            for rows, own, score in zip(share, values, scores, strict=True):
                own[part.label] = score.reward
                rows[-1].info |= {renamed.get(name, name): value for name, value in score.info.items()}
                if score.error:
                    rows[-1].info["reward_error"] = f"{part.label}: {describe(score.error)}"
                for name, number in score.metrics:
                    metrics[renamed[name] if name in taken else name].append(number)
        _add_up(parts, share, values)
        none_scored = all(rows[-1].reward is None for rows in share)
        for part, scores in results.items():
            _report_failures(part, scores, none_scored, whole_step)

    def _parts_of(self, problem: Problem | None, rewarded: bool) -> tuple[_Part, ...]:
        """The parts that score a problem. If its episode is `rewarded` already, the default reward adds nothing."""
        settings = (problem and problem.settings) or {}
        name = settings.get("reward_fn")
        args = settings.get("reward_fn_args", {})
        if rewarded and not name and self._reward is None:
            return ()
        if not name and not args:
            return self._default_parts
        key = repr((name, args))
        if key not in self._other_parts:
            self._other_parts[key] = self._build_parts(name or self._reward or "numeric", args, key)
        return self._other_parts[key]

    def _build_parts(self, reward: Any, args: Mapping[str, Any], owner: str = "") -> tuple[_Part, ...]:
        entries = reward if isinstance(reward, list | tuple) else [reward]
        parts = []
        seen = Counter(["env"])  # That label is the environment's.
        for entry in entries:
            source, weight, own = _entry(entry)
            function = Function(self._cfg, source, own, args)
            seen[function.name] += 1
            label = function.name + (f"_{seen[function.name]}" if seen[function.name] > 1 else "")
            parts.append(_Part(label, weight, Caller(self._cfg, function, self._workers, f"{label} {owner}")))
        if not parts:
            raise InputError("The list of rewards is empty. Name at least one.")
        if unknown := args.keys() - {key for part in parts for key in part.caller.function.given}:
            labels = " + ".join(part.label for part in parts)
            raise InputError(f"The reward {labels} has no argument {min(unknown)!r}. Correct reward_fn_args.")
        return tuple(parts)


def _add_up(parts: Sequence[_Part], share: Sequence[Rows], values: Sequence[dict[str, float | None]]) -> None:
    """Set each episode's reward. A part that is None for a whole group does not apply to it, as in TRL.

    One that is None for only some of a group leaves those unscored, as a sum without it would rank them wrongly.
    """
    applying: dict[int | str, set[str]] = defaultdict(set)
    for rows, own in zip(share, values, strict=True):
        applying[rows[-1].group].update(label for label, value in own.items() if value is not None)
    weights = {part.label: part.weight for part in parts} | {"env": 1.0}
    for rows, own in zip(share, values, strict=True):
        last = rows[-1]
        complete = "reward_error" not in last.info and all(own[label] is not None for label in applying[last.group])
        if (earned := own_return(rows)) is not None:
            own["env"] = earned
        terms = [weights[label] * value for label, value in own.items() if value is not None]
        last.reward = sum(terms) if terms and complete else None
        if len(own) > 1:
            last.info["reward_parts"] = own


def _report_failures(part: _Part, scores: Sequence[Score], none_scored: bool, whole_step: bool) -> None:
    """Tell the part's watch of its errors, and of its Nones if they leave no reply with a score."""
    errors = [score.error for score in scores if score.error]
    blanks = sum(score.reward is None and not score.error for score in scores)
    if none_scored and blanks:
        error = NoScoreError(
            f"The reward {part.label} returned None, NaN or infinity, so that no reply has a score. "
            "Let it return a finite number, such as 0 for a wrong reply."
        )
        # One step may hold only problems that it cannot judge, so this never stops a run at once.
        part.caller.watch.record([error] * (len(scores) - len(errors)) + errors, len(scores), whole_step=False)
    else:
        part.caller.watch.record(errors, len(scores), whole_step)


def _entry(entry: Any) -> tuple[Any, float, Mapping[str, Any]]:
    """The function or its name, the weight and the arguments of one part."""
    if isinstance(entry, RewardEntry):
        return entry.name, entry.weight, entry.args
    if isinstance(entry, Mapping):
        for key in entry:
            one_of("key of a reward:", key, RewardEntry.model_fields)
        return entry.get("name"), float(entry.get("weight", 1)), entry.get("args", {})
    if isinstance(entry, tuple) and len(entry) == 2:
        return entry[0], float(entry[1]), {}
    return entry, 1.0, {}
