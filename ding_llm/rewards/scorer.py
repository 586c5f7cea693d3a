"""Gives replies and episodes their rewards."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ..config import Config
from ..config.schema import RewardEntry
from ..data import Experience, Problem
from ..data.episodes import own_return, reward_after_truncation, split_episodes
from ..errors import InputError, one_of
from ..failures import describe
from .calling import Caller
from .function import Function, RewardFn, Rows
from .workers import Workers

Reward = RewardFn | str | Sequence[Any]
"""A function or its name; or a list of those, of (reward, weight), or of {name, weight, args}."""

_EARLIER = ("raw_reward", "unshaped_reward", "reward_parts", "reward_error")


class _Part(NamedTuple):
    label: str
    weight: float
    caller: Caller


class Scorer:
    """A reward is the weighted sum of its parts, plus what the environment gave. A problem may name its own parts."""

    def __init__(self, cfg: Config, reward: Reward | None = None) -> None:
        self._cfg, self._named = cfg, cfg.reward if reward is None else reward
        self._workers = Workers(cfg.reward_workers or 1)
        self._default = self._parts("numeric" if self._named is None else self._named, {})
        self._others: dict[str, tuple[_Part, ...]] = {}
        self.fn = self._default[0].caller.function.fn

    def check(self, problems: Sequence[Problem], unrewarded: Sequence[Problem] | None = None) -> None:
        """Refuse problems that their function cannot score, which needs no model.

        `unrewarded` are those that get no reward from an environment or workflow; by default, all.
        """
        needy = set(map(id, problems if unrewarded is None else unrewarded))
        shares = defaultdict(list)
        for problem in problems:
            shares[self._parts_of(problem, rewarded=id(problem) not in needy)].append(problem)
        for parts, share in shares.items():
            for part in parts:
                part.caller.function.check(share)

    def score(self, experiences: Sequence[Experience], train_iter: int = 0) -> dict[str, float]:
        """Set each `reward`, following `rollout.on_truncation`. Returns the metrics that the functions gave."""
        episodes, shares = split_episodes(experiences), defaultdict(list)
        for rows in episodes:
            last = rows[-1]
            last.info = {key: value for key, value in last.info.items() if key not in _EARLIER}
            last.reward = None if last.failed else reward_after_truncation(self._cfg, last, None)
            if not last.failed and (not last.truncated or self._cfg.rollout.on_truncation == "score"):
                shares[self._parts_of(last.problem, rewarded=own_return(rows) is not None)].append(rows)
        metrics: dict[str, list[float]] = defaultdict(list)
        for parts, share in shares.items():
            self._score_share(parts, share, train_iter, len(shares) == 1, metrics)
        for *earlier, last in episodes:
            for row in earlier:
                row.reward, row.info = last.reward, dict(last.info)
        return {name: fmean(values) for name, values in metrics.items()}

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
        values: list[dict[str, float | None]] = [{} for _ in share]
        for label, _, caller in parts:
            caller.function.check([rows[-1].problem or Problem("") for rows in share])
            scores, logged = caller.score(share, train_iter, whole_step)
            for name, numbers in logged.items():
                metrics[name] += numbers
            for rows, own, score in zip(share, values, scores, strict=True):
                own[label] = score.reward
                rows[-1].info |= score.info | (
                    {"reward_error": f"{label}: {describe(score.error)}"} if score.error else {}
                )
        weights = {part.label: part.weight for part in parts} | {"env": 1.0}
        for rows, own in zip(share, values, strict=True):
            if (earned := own_return(rows)) is not None:
                own["env"] = earned
            # As in TRL, None from one of several parts means that it does not apply. A failure is not that.
            terms = [weights[label] * value for label, value in own.items() if value is not None]
            rows[-1].reward = sum(terms) if terms and "reward_error" not in rows[-1].info else None
            if len(own) > 1:
                rows[-1].info["reward_parts"] = own

    def _parts_of(self, problem: Problem | None, rewarded: bool) -> tuple[_Part, ...]:
        own = (problem and problem.settings) or {}
        name, args = own.get("reward_fn"), own.get("reward_fn_args", {})
        if rewarded and not name and self._named is None:
            return ()
        if not name and not args:
            return self._default
        if (key := repr((name, args))) not in self._others:
            self._others[key] = self._parts(name or self._named or "numeric", args)
        return self._others[key]

    def _parts(self, reward: Any, args: Mapping[str, Any]) -> tuple[_Part, ...]:
        parts, seen = [], Counter(["env"])
        for entry in reward if isinstance(reward, list | tuple) else [reward]:
            source, weight, own = _entry(entry)
            function = Function(self._cfg, source, {**own, **args})
            seen[function.name] += 1
            label = function.name + (f"_{seen[function.name]}" if seen[function.name] > 1 else "")
            parts.append(_Part(label, weight, Caller(self._cfg, function, self._workers)))
        if not parts:
            raise InputError("The list of rewards is empty. Name at least one.")
        return tuple(parts)


def _entry(entry: Any) -> tuple[Any, float, Mapping[str, Any]]:
    if isinstance(entry, RewardEntry):
        return entry.name, entry.weight, entry.args
    if isinstance(entry, Mapping):
        for key in entry:
            one_of("key of a reward:", key, RewardEntry.model_fields)
        return entry.get("name"), float(entry.get("weight", 1)), entry.get("args", {})
    return (entry[0], float(entry[1]), {}) if isinstance(entry, tuple) and len(entry) == 2 else (entry, 1.0, {})
