"""The error rates and the power of comparisons, in seeded simulations with a known truth.

Run as a script, it prints the rates over more trials.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr, ndtri

from ding_llm.runs.uncertainty import Contrast, Scale, Scores, score_interval


@dataclass(frozen=True)
class World:
    """Effects add up on a latent scale, and a binary reward is 1 with the probability Φ of their sum."""

    means: tuple = (0.5, 0.5)
    seeds: tuple = (3,)
    """The number for each setting; one stands for all. The same holds for `seed_spread`."""
    problems: int = 30
    samples: int = 2
    seed_spread: tuple = (0.15,)
    shared_seed_spread: float = 0.0
    """Of what a seed does to all settings alike."""
    problem_spread: float = 1.0
    taste_spread: float = 0.3
    """Of what a setting does to one problem."""
    run_spread: float = 0.4
    """Of what one run does to one problem."""
    shared_draws: float = 0.5
    """The share of samples whose random draw decides alike in all runs."""
    rewards: str = "binary"
    sets: int = 1

    def draw(self, rng):
        """Each setting's scores, and their scale."""
        count, shape = len(self.means), (self.problems, self.samples)
        difficulty = rng.normal(0, self.problem_spread, self.problems)
        shared = rng.normal(0, self.shared_seed_spread, (max(self.seeds), 1))
        common_draws, is_common = rng.random(shape), rng.random(shape) < self.shared_draws
        settings = zip(self.means, np.resize(self.seeds, count), np.resize(self.seed_spread, count), strict=True)
        replies = []
        for mean, seeds, seed_spread in settings:
            effects = difficulty + rng.normal(0, self.taste_spread, self.problems) + shared[:seeds]
            effects += rng.normal(0, seed_spread, (seeds, 1)) + rng.normal(0, self.run_spread, effects.shape)
            draws = np.where(is_common, common_draws, rng.random((seeds, *shape)))
            if self.rewards == "normal":
                replies.append(mean + effects[..., None] + ndtri(draws))
                continue
            spreads = [1, self.problem_spread, self.taste_spread, self.shared_seed_spread, seed_spread, self.run_spread]
            right = draws < ndtr(ndtri(mean) * np.linalg.norm(spreads) + effects)[..., None]
            replies.append(right + (rng.uniform(-0.1, 0.1, right.shape) if self.rewards == "bonus" else 0.0))
        scale = Scale(0, 1, self.rewards == "binary")
        if self.rewards in ("normal", "bonus"):
            scale = Scale(min(map(np.min, replies)), max(map(np.max, replies)))
        tables = [np.array_split(rewards.mean(axis=2), self.sets, axis=1) for rewards in replies]
        return [Scores.of_sets(range(len(sets[0])), sets) for sets in tables], scale


def contrasts(settings, scale):
    pairs = list(combinations(range(len(settings)), 2))
    return {(a, b): Contrast(settings[a], settings[b], scale, len(pairs), settings) for a, b in pairs}


def rates(world, trials):
    """How often: any equal settings are called different; a score's interval covers; all differences' intervals do."""
    rng, false_alarms, scores_cover, differences_cover = np.random.default_rng(0), [], [], []
    for _ in range(trials):
        settings, scale = world.draw(rng)
        intervals = [score_interval(scores, scale) for scores in settings]
        scores_cover.append([low <= mean <= high for (_, low, high), mean in zip(intervals, world.means, strict=True)])
        truths = [
            (world.means[a] - world.means[b], contrast.interval())
            for (a, b), contrast in contrasts(settings, scale).items()
        ]
        missed = [truth for truth, (_, low, high) in truths if not low <= truth <= high]
        false_alarms.append(0 in missed)
        differences_cover.append(not missed)
    return np.mean(false_alarms), np.mean(scores_cover, axis=0).min(), np.mean(differences_cover)


WORLDS = {
    "small seed spread": World(),
    "no seed spread": World(seed_spread=(0,)),
    "large seed spread": World(seed_spread=(0.8,), samples=8),
    "seed spread like the problems'": World(seed_spread=(0.4,), problems=96, samples=4, means=(0.5,) * 3),
    "runs that are all alike": World(seed_spread=(0,), run_spread=0, shared_draws=1, taste_spread=1, samples=1),
    "seeds that pair": World(means=(0.3,) * 4, shared_seed_spread=0.5),
    "near 0": World(means=(0.03,) * 3, problem_spread=2),
    "near 0, many samples": World(means=(0.05, 0.05), problem_spread=3, taste_spread=1.5, samples=16),
    "near 1": World(means=(0.97, 0.97, 0.85), samples=1),
    "near 0, with a bonus": World(means=(0.04, 0.04), problem_spread=2, rewards="bonus"),
    "near an end of two other values": World(means=(0.01, 0.05), problem_spread=2, samples=1, rewards="discrete"),
    "continuous": World(means=(2, 2, 3), rewards="normal"),
    "continuous, only problems vary": World(rewards="normal", seed_spread=(0,), run_spread=0, shared_draws=1),
    "continuous, only seeds vary": World(rewards="normal", seed_spread=(10,)),
    "6 settings, only seeds vary": World(means=(0,) * 6, rewards="normal", seed_spread=(10,)),
    "2 seeds": World(means=(0,) * 4, seeds=(2,), rewards="normal", seed_spread=(3,)),
    "unequal numbers of seeds": World(means=(0.5,) * 3, seeds=(2, 3, 8), seed_spread=(0.5,), shared_seed_spread=0.3),
    "one setting varies": World(means=(0,) * 4, rewards="normal", seed_spread=(10, 0, 0, 0)),
    "half of the settings vary": World(means=(0,) * 6, rewards="normal", seed_spread=(10, 0)),
    "the fewest seeds vary most": World(means=(0,) * 3, seeds=(3, 8, 8), rewards="normal", seed_spread=(5, 0.5, 0.5)),
    "3 sets": World(means=(0.4,) * 3, sets=3),
}
DEMO = World(means=(0.11, 0.55, 0.55), problems=96, seed_spread=(0, 0.15, 0.15), taste_spread=0.8)


@pytest.mark.parametrize(
    ("names", "trials", "slack"),
    [(list(WORLDS)[::4], 120, 0.04), pytest.param(list(WORLDS), 600, 0.015, marks=pytest.mark.extended)],
    ids=["some worlds", "all worlds"],
)
def test_equal_settings_are_seldom_called_different_and_intervals_cover(names, trials, slack):
    """`slack` is the simulation's own noise in one world. The mean over the worlds has next to none."""
    found = {name: rates(WORLDS[name], trials) for name in names}
    assert {name: rate for name, rate in found.items() if rate[0] > 0.05 + slack or min(rate[1:]) < 0.93 - slack} == {}
    false_alarms, *coverages = np.mean(list(found.values()), axis=0)
    assert 0.005 < false_alarms < 0.05 and all(0.95 < coverage < 0.995 for coverage in coverages)


def power(world, trials):
    """How often the first setting is found worse than all that are better."""
    rng, hits = np.random.default_rng(1), []
    for _ in range(trials):
        found = contrasts(*world.draw(rng))
        better = [number for number, mean in enumerate(world.means) if mean > world.means[0]]
        hits.append(all(found[0, number].interval().high < 0 for number in better))
    return np.mean(hits)


POWER = {
    "the demo": (DEMO, 0.97),
    "the demo, with 4 settings": (replace(DEMO, means=(0.11, 0.55, 0.55, 0.55), seed_spread=(0, *[0.15] * 3)), 0.97),
    "the demo, with 2 idle settings": (
        replace(DEMO, means=(0.11, 0.11, 0.55, 0.55), seed_spread=(0, 0, 0.2, 0.2)),
        0.95,
    ),
    # Unpaired, the spread of these seeds or of these problems would hide the difference.
    "seeds that pair": (World((0, 1), rewards="normal", shared_seed_spread=5, seed_spread=(0.05,)), 0.85),
    "problems that pair": (World((0, 1), rewards="normal", problem_spread=20, seed_spread=(0.05,)), 0.85),
}


@pytest.mark.parametrize("name", POWER)
def test_real_differences_are_found(name):
    world, least = POWER[name]
    assert power(world, 100) >= least


def advice_and_its_power(world, trials):
    """The median advice of small experiments, by its kind, and how often one of the advised size finds the truth."""
    rng, advice = np.random.default_rng(2), []
    for _ in range(trials // 4):
        contrast = contrasts(*world.draw(rng))[0, 1]
        advice.append(contrast.needs(world.problems))
    seeds = np.median([min((more.seeds for more in needs if not more.problems), default=np.inf) for needs in advice])
    problems = np.median([min((more.problems for more in needs if not more.seeds), default=np.inf) for needs in advice])
    found = {}
    if seeds < np.inf:
        found["seeds"] = seeds, power(replace(world, seeds=(world.seeds[0] + int(seeds),)), trials)
    if problems < np.inf:
        found["problems"] = problems, power(replace(world, problems=world.problems + int(problems)), trials)
    return found


SHORT_OF = {
    "seeds": World((0, 0.9), rewards="normal", problems=200, seed_spread=(0.6,), taste_spread=0.1),
    "problems": World((0.46, 0.55), seeds=(5,), problems=60, samples=8, seed_spread=(0,), taste_spread=1.5),
}


@pytest.mark.parametrize("kind", SHORT_OF)
def test_the_advice_names_what_helps_and_about_how_much(kind):
    found = advice_and_its_power(SHORT_OF[kind], 160)
    assert power(SHORT_OF[kind], 100) < 0.5  # As it is, the experiment is mostly undecided.
    assert list(found) == [kind] and 0.6 < found[kind][1] < 0.95


def test_with_one_source_of_variance_the_interval_is_the_paired_t_tests():
    rng = np.random.default_rng(0)
    for shape, axis in [((4, 1), 1), ((1, 20), 0)]:
        tables = [np.zeros((4, 20)) + rng.normal(size=shape) for _ in range(2)]
        expected = stats.ttest_rel(*(table.mean(axis) for table in tables)).confidence_interval()
        found = Contrast(*(Scores.of_sets(range(4), [table]) for table in tables), Scale(-9, 9)).interval()
        assert found[1:] == pytest.approx(expected)


if __name__ == "__main__":
    print("false alarms, coverage of a score, coverage of all differences")
    for name, world in WORLDS.items():
        print(f"{name:36}", np.round(rates(world, 2000), 3))
    for name, (world, _) in POWER.items():
        print(f"power, {name:36}", power(world, 1000))
    for world in SHORT_OF.values():
        print("advice and its power", advice_and_its_power(world, 1000))
