"""95% intervals for the difference between two settings that were evaluated on the same draws."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_UPPER = 0.975


class Difference(NamedTuple):
    """A difference between two settings, with its confidence interval.

    `margin` is half of the interval. With one seed it is the evaluation's alone, or None.
    """

    value: float
    margin: float | None
    seeds: int

    @property
    def ends(self) -> tuple[float | None, float | None]:
        if self.margin is None:
            return None, None
        return self.value - self.margin, self.value + self.margin

    @property
    def sign(self) -> int:
        """−1 or 1 where an interval over seeds excludes 0, and else 0."""
        is_clear = self.seeds > 1 and self.margin is not None and abs(self.value) > self.margin
        return int(np.sign(self.value)) * is_clear


def over_seeds(ours: Mapping[int, float], theirs: Mapping[int, float]) -> Difference | None:
    """Returns Student's interval for the figures of the seeds that both have.

    Runs with one seed share their first weights and their batches, so their difference is steadier
    than either of them.
    """
    each = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
    if len(each) < 2:
        return Difference(each[0], None, 1) if each else None
    error = statistics.stdev(each) / math.sqrt(len(each))
    return Difference(statistics.fmean(each), stats.t.ppf(_UPPER, len(each) - 1) * error, len(each))


def of_evaluations(ours: Sequence[float], theirs: Sequence[float], repeats: int) -> float:
    """Returns the margin that the Monte Carlo error gives, from two `Estimate.deviations`."""
    return stats.t.ppf(_UPPER, repeats) * math.dist(ours, theirs)


def is_best(
    own: Mapping[int, float], rivals: Sequence[Mapping[int, float]], maximise: bool
) -> bool:
    """Says whether the interval against every rival excludes 0, on the better side."""
    differences = [over_seeds(own, rival) for rival in rivals]
    return bool(rivals) and all(x and x.sign == (1 if maximise else -1) for x in differences)
