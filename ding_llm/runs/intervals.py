"""mean@k and pass@k, with 95% confidence intervals. The unit is the problem, as its samples are not independent."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import fmean, variance
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


def summarise(groups: Sequence[Sequence[float]], samples: int, threshold: float) -> dict[str, Estimate]:
    """From each problem's rewards: `mean@samples`, and `pass@k` for the powers of 2 up to it, and for itself.

    A problem counts for `pass@k` if it has k rewards.
    """
    if not (groups := [each for each in groups if each]):
        return {}
    binary = all(reward in (0, 1) for each in groups for reward in each)
    means = list(map(fmean, groups))
    estimates = {f"mean@{samples}": _share(means, samples) if binary else _mean(means)}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        chances = [pass_at(k, len(each), sum(r >= threshold for r in each)) for each in groups if len(each) >= k]
        if chances:
            estimates[f"pass@{k}"] = _share(chances, samples / k)
    return estimates


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - right, k) / comb(samples, k)


def _quantile(problems: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(problems - 1, 0.975))


def _mean(values: list[float]) -> Estimate:
    """Student's interval."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    half = _quantile(len(values)) * sqrt(variance(values) / len(values))
    return Estimate(mean, mean - half, mean + half)


def _share(values: list[float], draws: float) -> Estimate:
    """Wilson's interval, which stays within [0, 1] and keeps a width at either end.

    A problem is worth between 1 and `draws` independent trials, by how little the problems differ.
    """
    share, count = fmean(values), len(values)
    if count < 2:
        return Estimate(share, None, None)
    spread, most = variance(values), share * (1 - share)
    trials = count * (min(max(most / spread if spread else draws, 1), draws) if most else 1)
    z = _quantile(count)
    middle, scale = share + z * z / (2 * trials), 1 + z * z / trials
    half = z * sqrt(most / trials + (z / (2 * trials)) ** 2)
    return Estimate(share, max((middle - half) / scale, 0.0), min((middle + half) / scale, 1.0))
