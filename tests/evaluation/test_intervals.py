"""The intervals for a difference, on simulated arms whose difference is known."""

import numpy as np
import pytest

from vdm.evaluation import estimate, intervals
from vdm.tasks.task import Average

TRIES = 4000


def arms(seeds, *effects):
    """A seed moves all arms alike, and each run has noise of its own."""
    random = np.random.default_rng(seeds)
    for _ in range(TRIES):
        shared = random.normal(3, 0.05, seeds)
        yield [dict(enumerate(shared + x + random.normal(0, 0.01, seeds))) for x in effects]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_covers_the_true_difference(seeds):
    ends = np.array([intervals.over_seeds(*both).ends for both in arms(seeds, -0.02, 0)])
    assert 0.93 < np.mean((ends[:, 0] < -0.02) & (ends[:, 1] > -0.02)) < 0.97


def test_arms_that_are_the_same_rarely_have_a_best_and_a_better_one_is_found():
    def has_best(first, second):
        return intervals.is_best(first, [second], False) or intervals.is_best(
            second, [first], False
        )

    assert np.mean([has_best(*both) for both in arms(3, 0, 0)]) < 0.06
    assert np.mean([intervals.is_best(x, rest, True) for x, *rest in arms(3, 0.1, 0, 0)]) > 0.95
    assert not intervals.is_best({1: 1.0}, [{1: 9.0}], False)


def test_with_one_seed_the_interval_covers_the_evaluations_own_noise():
    random, draws, covered = np.random.default_rng(0), estimate.plan_draws(300, 8), []
    for _ in range(1000):
        shared, *own = random.normal(size=(3, len(draws.row)))
        totals = (draws.row / 100 + shared + 0.1 * x for x in own)
        scores = ({"loss": Average(x, np.ones_like(x))} for x in totals)
        first, second = (estimate.estimate(x, draws, "loss") for x in scores)
        margin = intervals.of_evaluations(first.deviations, second.deviations, 8)
        covered.append(abs(first.means["loss"] - second.means["loss"]) < margin < first.stderr)
    assert 0.92 < np.mean(covered) < 0.975
