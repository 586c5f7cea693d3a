"""Intervals for scores and their differences, with seeds and problems as crossed random effects.

A margin joins a part for the seeds and one for the problems, each with Student's t of its own degrees of freedom.
Satterthwaite's single t would be narrower, and covers too little when the spread of 3 seeds happens to be small.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from .intervals import Estimate, t_quantile, wilson_bounds

ALPHA = 0.05
MOST_SEEDS = 100
MOST_PROBLEMS_FACTOR = 100
_POWER_QUANTILE = NormalDist().inv_cdf(0.8)


class Term(NamedTuple):
    """A part of the variance of a mean, and the degrees of freedom of its estimate."""

    variance: float
    freedom: float


class Scale(NamedTuple):
    """The range of the single rewards."""

    low: float = 0.0
    high: float = 1.0
    binary: bool = False


@dataclass(frozen=True)
class Scores:
    """What the runs of one setting scored."""

    seeds: tuple[int, ...]
    """In rising order. A model that was only evaluated has none, and one row."""
    means: np.ndarray
    sets: tuple[np.ndarray, ...] = ()
    """For each held-out set, the mean reward by run and problem; empty if that was not stored."""
    logged_terms: tuple[Term, ...] = ()
    """Without `sets`, what the logged intervals say of the variance between problems."""
    unscored: float = 0.0
    """The share of replies that have no score, and that count as the lowest reward."""

    @classmethod
    def of_sets(cls, seeds: Iterable[int], sets: Sequence[np.ndarray], unscored: float = 0.0) -> "Scores":
        means = sum(rewards.mean(axis=1) for rewards in sets) / len(sets)
        return cls(tuple(seeds), np.asarray(means), tuple(sets), unscored=unscored)

    @cached_property
    def mean(self) -> float:
        return float(self.means.mean())

    @cached_property
    def spread(self) -> "Spread":
        seeds = (_term(self.means),) if len(self.seeds) > 1 else ()
        if not self.sets:
            return Spread(seeds, self.logged_terms)
        return Spread(seeds, _problem_terms([rewards.mean(axis=0) for rewards in self.sets]), _residual(self.sets))


@dataclass(frozen=True)
class Spread:
    """The variance of a score or of a difference. Terms that cannot be estimated are absent."""

    seeds: tuple[Term, ...]
    problems: tuple[Term, ...]
    residual: float = 0.0
    """The part that belongs to one run on one problem, which the seeds' and the problems' terms both hold."""
    pooled: Term | None = None
    """The seeds' terms as all the settings together estimate them."""

    def margin(self, comparisons: int = 1) -> float:
        """Half the width of an interval that holds together with those of the other comparisons."""
        problems = _squared_margin(self.problems, ALPHA / comparisons)
        beyond_residual = problems * self._share_beyond_residual()
        return sqrt(max(self._squared_seed_margin(comparisons) + beyond_residual, problems))

    def standard_error(self) -> float:
        problems = _variance(self.problems)
        return sqrt(max(_variance(self.seeds) + problems * self._share_beyond_residual(), problems))

    def with_more(self, seeds: int, problems_factor: float) -> "Spread":
        """The spread to expect with further seeds of each setting, and that many times the problems."""
        fewest = min((term.freedom + 1 for term in self.seeds), default=1)
        seeds_factor = (fewest + seeds) / fewest
        residual = self.residual / (seeds_factor * problems_factor)

        def grown(terms: Sequence[Term], factor: float, more_freedom: float) -> tuple[Term, ...]:
            variance = max(_variance(terms) - self.residual, 0) / factor + residual
            shares = [term.variance / _variance(terms) if _variance(terms) else 1 / len(terms) for term in terms]
            return tuple(
                Term(variance * share, term.freedom * more_freedom) for term, share in zip(terms, shares, strict=True)
            )

        seed_freedom = (fewest + seeds - 1) / max(fewest - 1, 1)
        return Spread(
            grown(self.seeds, seeds_factor, seed_freedom),
            grown(self.problems, problems_factor, problems_factor),
            residual,
            grown([self.pooled], seeds_factor, seed_freedom)[0] if self.pooled else None,
        )

    def _share_beyond_residual(self) -> float:
        variance = _variance(self.problems)
        return max(1 - self.residual / variance, 0) if variance else 0.0

    def _squared_seed_margin(self, comparisons: int) -> float:
        """Bonferroni's correction on the 2 degrees of freedom of 3 seeds leaves no power, and pooling gives more.

        As settings may vary unequally, the pooled margin is kept between the pair's own margins without and with the
        correction. Either of the two corrected margins may thus decide, so each gets half of the error rate.
        """
        if self.pooled is None or comparisons == 1:
            return _squared_margin(self.seeds, ALPHA / comparisons)
        alpha = ALPHA / comparisons / 2
        pooled = _squared_margin([self.pooled], alpha)
        return min(max(pooled, _squared_margin(self.seeds, ALPHA)), _squared_margin(self.seeds, alpha))


class More(NamedTuple):
    """Further seeds of each setting, and further problems."""

    seeds: int
    problems: int


def score_interval(scores: Scores, scale: Scale) -> Estimate:
    """A setting's mean, with its 95% interval."""
    mean, spread = scores.mean, scores.spread
    if not (spread.seeds or spread.problems):
        return Estimate(mean, None, None)
    margin = spread.margin()
    low, high = mean - margin, mean + margin
    width = scale.high - scale.low
    if scores.sets and spread.problems and width:  # Near an end of the scale, the mean is skewed.
        share = min(max((mean - scale.low) / width, 0), 1)
        missed = _missed_share(scores)
        bounds = [share * (1 - missed), share + (1 - share) * missed]
        if margin and 0 < share < 1:
            z = t_quantile(sum(term.freedom for term in spread.problems))
            bounds += wilson_bounds(share, share * (1 - share) * (z * width / margin) ** 2, z)
        low = min(low, scale.low + width * min(bounds))
        high = max(high, scale.low + width * max(bounds))
    high += scores.unscored * width
    return Estimate(mean, max(low, 0.0), min(high, 1.0)) if scale.binary else Estimate(mean, low, high)


@dataclass(frozen=True)
class Contrast:
    """The first setting's score minus the second's."""

    first: Scores
    second: Scores
    scale: Scale
    comparisons: int = 1
    peers: Sequence[Scores] = ()
    """All the settings that are scored on this scale, these two included."""

    @property
    def value(self) -> float:
        return self.first.mean - self.second.mean

    @cached_property
    def spread(self) -> Spread:
        """Problems are paired where their rewards are stored, and seeds if both settings have the same ones."""
        first, second = self.first, self.second
        seeds_pair = len(first.seeds) > 1 and first.seeds == second.seeds
        seeds = (_term(first.means - second.means),) if seeds_pair else first.spread.seeds + second.spread.seeds
        residual = first.spread.residual + second.spread.residual
        problems: tuple[Term, ...] = ()
        if first.sets and second.sets:
            sets = list(zip(first.sets, second.sets, strict=True))
            problems = _problem_terms([ours.mean(axis=0) - theirs.mean(axis=0) for ours, theirs in sets])
            if seeds_pair:
                residual = _residual([ours - theirs for ours, theirs in sets])
        elif first.spread.problems and second.spread.problems:
            problems = first.spread.problems + second.spread.problems
        return Spread(seeds, problems, residual, self._pooled(seeds_pair) if seeds else None)

    def interval(self) -> Estimate:
        """The difference, with an interval that holds whatever the unscored replies would have scored."""
        if not (self.spread.seeds or self.spread.problems):
            return Estimate(self.value, None, None)
        margin = max(self.spread.margin(self.comparisons), self._least_margin(1))
        width = self.scale.high - self.scale.low
        low = self.value - margin - self.second.unscored * width
        high = self.value + margin + self.first.unscored * width
        if self.scale.binary:
            low, high = max(low, -1.0), min(high, 1.0)
        return Estimate(self.value, low, high)

    def assured_size(self) -> float:
        """How far the difference is from 0 if the unscored replies speak against it."""
        behind = self.second if self.value > 0 else self.first
        return abs(self.value) - behind.unscored * (self.scale.high - self.scale.low)

    def needs(self, problems: int) -> list[More]:
        """The ways to be decided 4 times in 5 if the difference is as it looks: by seeds, by problems, or else both."""
        seed_counts = range(1, MOST_SEEDS + 1 if self.spread.seeds else 0)
        factors = np.geomspace(1.1, MOST_PROBLEMS_FACTOR, 60).tolist() if self.spread.problems else []
        by_seeds = [(seeds, 1.0) for seeds in seed_counts]
        by_problems = [(0, factor) for factor in factors]
        plans = [self._first_that_decides(by_seeds), self._first_that_decides(by_problems)]
        if not any(plans) and by_seeds and by_problems:
            fewest = min(term.freedom + 1 for term in self.spread.seeds)
            plans = [self._first_that_decides((seeds, 1 + seeds / fewest) for seeds in seed_counts)]
        return [More(seeds, _rounded_up(problems * (factor - 1))) for seeds, factor in filter(None, plans)]

    def _first_that_decides(self, plans: Iterable[tuple[int, float]]) -> tuple[int, float] | None:
        for seeds, factor in plans:
            spread = self.spread.with_more(seeds, factor)
            margin = max(spread.margin(self.comparisons), self._least_margin(factor))
            if margin + _POWER_QUANTILE * spread.standard_error() < self.assured_size():
                return seeds, factor
        return None

    def _least_margin(self, problems_factor: float) -> float:
        """Rewards of 0 and 1 may agree on every problem by chance. Other rewards only need a guard against rounding."""
        if self.scale.binary and self.first.sets and self.spread.problems:
            return _missed_share(self.first) / problems_factor
        return 1e-8 * max(abs(self.first.mean), abs(self.second.mean))

    def _pooled(self, seeds_pair: bool) -> Term:
        if seeds_pair:
            peers = [peer for peer in self.peers if peer.seeds == self.first.seeds] or [self.first, self.second]
            means = np.stack([peer.means for peer in peers])
            variance, freedom = _interaction(means)
            return Term(2 * variance / len(self.first.seeds), freedom)
        peers = [peer for peer in self.peers or (self.first, self.second) if len(peer.seeds) > 1]
        freedom = sum(len(peer.seeds) - 1 for peer in peers)
        variance = sum(float(np.square(peer.means - peer.mean).sum()) for peer in peers) / freedom
        counts = [len(side.seeds) for side in (self.first, self.second) if len(side.seeds) > 1]
        return Term(sum(variance / count for count in counts), freedom)


def _squared_margin(terms: Iterable[Term], alpha: float) -> float:
    return sum(t_quantile(term.freedom, alpha) ** 2 * term.variance for term in terms)


def _variance(terms: Iterable[Term]) -> float:
    return sum(term.variance for term in terms)


def _term(values: np.ndarray) -> Term:
    return Term(float(values.var(ddof=1)) / len(values), len(values) - 1)


def _problem_terms(sets: Sequence[np.ndarray]) -> tuple[Term, ...]:
    """A term for each set, from its problems' means. Sets weigh the same. One problem shows no variance."""
    if any(len(means) < 2 for means in sets):
        return ()
    return tuple(_term(means / len(sets)) for means in sets)


def _residual(sets: Sequence[np.ndarray]) -> float:
    if any(min(rewards.shape) < 2 for rewards in sets):
        return 0.0
    return sum(_interaction(rewards).variance / rewards.size for rewards in sets) / len(sets) ** 2


def _interaction(table: np.ndarray) -> Term:
    """The variance of a cell once the effects of its row and its column are taken out."""
    centred = table - table.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    freedom = (table.shape[0] - 1) * (table.shape[1] - 1)
    return Term(float(np.square(centred).sum()) / freedom, freedom)


def _missed_share(scores: Scores) -> float:
    """The largest share that a kind of problem may have and yet be absent from the sample: about 3 / problems."""
    problems = len(scores.sets) / fmean(1 / rewards.shape[1] for rewards in scores.sets)
    return float(1 - ALPHA ** (1 / problems))


def _rounded_up(count: float) -> int:
    """To two digits, as it is only an estimate."""
    unit = 10 ** max(len(str(ceil(count))) - 2, 0)
    return int(ceil(count / unit) * unit)
