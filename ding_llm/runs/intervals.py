"""mean@k and pass@k, with 95% confidence intervals. The unit is the problem, as its samples are not independent."""

from collections.abc import Sequence
from functools import lru_cache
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
    groups = [rewards for rewards in groups if rewards]
    if not groups:
        return {}
    binary = all(reward in (0, 1) for rewards in groups for reward in rewards)
    means = list(map(fmean, groups))
    estimates = {f"mean@{samples}": _wilson_interval(means, samples) if binary else _student_interval(means)}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        pass_rates = [
            pass_at(k, len(rewards), right=sum(reward >= threshold for reward in rewards))
            for rewards in groups
            if len(rewards) >= k
        ]
        if pass_rates:
            estimates[f"pass@{k}"] = _wilson_interval(pass_rates, samples / k)
    return estimates


def pass_at(k: int, samples: int, right: int) -> float:
    """The probability that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - right, k) / comb(samples, k)


@lru_cache(1024)
def t_quantile(freedom: float, alpha: float = 0.05) -> float:
    """The value that Student's t exceeds, on either side, with the probability `alpha`."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha / 2))


def _student_interval(values: list[float]) -> Estimate:
    """The mean, with Student's t interval."""
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    half = t_quantile(len(values) - 1) * sqrt(variance(values) / len(values))
    return Estimate(mean, mean - half, mean + half)


def _wilson_interval(values: list[float], draws: float) -> Estimate:
    """A mean of shares, with Wilson's interval, which stays within [0, 1] and keeps a width at either end.

    A problem is worth between 1 and `draws` independent trials, by how little the problems differ.
    """
    share, count = fmean(values), len(values)
    if count < 2:
        return Estimate(share, None, None)
    observed_variance = variance(values)
    bernoulli_variance = share * (1 - share)
    if not bernoulli_variance:
        trials_per_problem: float = 1
    elif not observed_variance:
        trials_per_problem = draws
    else:
        trials_per_problem = min(max(bernoulli_variance / observed_variance, 1), draws)
    return Estimate(share, *wilson_bounds(share, count * trials_per_problem, t_quantile(count - 1)))


def wilson_bounds(share: float, trials: float, z: float) -> tuple[float, float]:
    """The ends of Wilson's interval, where `z` is the quantile of its level."""
    middle = share + z * z / (2 * trials)
    scale = 1 + z * z / trials
    half = z * sqrt(share * (1 - share) / trials + (z / (2 * trials)) ** 2)
    return max((middle - half) / scale, 0.0), min((middle + half) / scale, 1.0)
