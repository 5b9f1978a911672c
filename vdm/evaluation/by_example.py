"""Each example's own bound, and a map of where its bits are. A picture may have any size."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from vdm.data import windows
from vdm.data.dataset import Split
from vdm.evaluation import estimate
from vdm.evaluation.cache import Scores

_MAP_VALUES_AT_ONCE = 2**24
# With one time for each window, the estimate wouldn't be stratified at all.
_FEWEST_DRAWS = 2


@dataclasses.dataclass(frozen=True)
class Bounds:
    """`sets` has several independent estimates in bits/dim for each example.

    `maps` are in bits for each pixel. Where sizes differ, the smaller ones are filled with NaN.
    """

    sets: np.ndarray
    maps: np.ndarray

    @property
    def means(self) -> np.ndarray:
        return self.sets.mean(axis=1)

    @property
    def errors(self) -> np.ndarray:
        return self.sets.std(axis=1, ddof=1) / math.sqrt(self.sets.shape[1])


def bounds(
    score: Callable[[Split, estimate.Draws], Scores],
    split: Split,
    rows: np.ndarray,
    draws: int,
    sets: int,
    with_maps: bool = False,
) -> Bounds:
    """Scores those rows, with `sets` of `draws` times each. A picture's windows share its draws."""
    if not windows.has_whole_pictures(split):
        parts = [
            _drawn(score, split, x, draws, sets) for x in _cut(split, rows, draws * sets, with_maps)
        ]
        bits, _, maps = map(np.concatenate, zip(*parts, strict=True))
        return Bounds(bits, maps)

    cover = windows.Cover(dataclasses.replace(split, rows=split.rows[rows]))
    draws = max(math.ceil(draws / np.median(cover.counts)), _FEWEST_DRAWS)
    bits, weights = np.zeros((2, len(rows), sets))
    maps = np.full((len(rows), *cover.sizes.max(axis=0) * with_maps), np.nan)
    for some in _cut(split, cover.split.rows, draws * sets, with_maps):
        own_bits, own_weights, own_maps = _drawn(score, cover.split, some, draws, sets)
        np.add.at(bits, owners := cover.owners(some), own_bits)
        np.add.at(weights, owners, own_weights)
        for owner, own, start, first, stop in zip(
            owners, own_maps, *cover.located(some), strict=False
        ):
            maps[owner, *map(slice, first, stop)] = own[*map(slice, first - start, stop - start)]
    return Bounds(bits / weights, maps)


def _cut(split: Split, rows: np.ndarray, draws: int, with_maps: bool) -> list[np.ndarray]:
    """Every draw has a map of its own, so only some rows are scored at a time."""
    values = with_maps * len(rows) * draws * math.prod(split.spec["images"].shape[:-1])
    return np.array_split(rows, np.clip(math.ceil(values / _MAP_VALUES_AT_ONCE), 1, len(rows)))


def _drawn(
    score: Callable[[Split, estimate.Draws], Scores],
    split: Split,
    rows: np.ndarray,
    draws: int,
    sets: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each set's mean and weight, and each row's mean map if there are maps."""
    scores = score(split, estimate.plan_each(rows, draws, sets))
    bits, weights = (x.reshape(len(rows), sets, draws).mean(axis=2) for x in scores["bpd"])
    if "bits_per_pixel" not in scores:
        return bits, weights, np.zeros(0)
    maps = scores["bits_per_pixel"].total
    return bits, weights, maps.reshape(len(rows), -1, *maps.shape[1:]).mean(axis=1)
