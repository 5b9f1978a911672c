"""The share of samples that are near copies of a training example.

A picture's distance from its nearest training example is divided by that from its 50 nearest
(Carlini et al. 2023), so that a plain picture doesn't pass for a copy. Held-out examples set the
limit (Meehan et al. 2020).
"""

import functools

import numpy as np

from vdm.data.columns import Lazy
from vdm.io import images
from vdm.io.progress import progress

# The share of held-out examples that count as copies, and so the rate of a perfect model.
BASE_RATE = 0.02
FEWEST_HELD_OUT = 50
_NEIGHBOURS, _SIDE, _PAIRS_SHOWN, _ROWS_AT_ONCE = 50, 32, 16, 2048


class Copies:
    """Compares pixels, at up to 32×32, and counts a mirror image as the picture itself."""

    def __init__(self, train: Lazy, held_out: Lazy, levels: int) -> None:
        self._train, self._held_out, self._levels = train, held_out, levels

    def __call__(self, samples: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the rate, and a picture of the nearest pairs, with each sample on the left."""
        ratios, nearest = self._ratios(samples)
        first = np.argsort(ratios, kind="stable")[:_PAIRS_SHOWN]
        sides = (samples[first], self._train[nearest[first]])
        pairs = images.side_by_side(*(images.to_picture(x, self._levels) for x in sides))
        captions = ["copy" if x <= self._limit else "" for x in ratios[first]]
        return float(np.mean(ratios <= self._limit)), images.whole_sheet(pairs, captions)

    @functools.cached_property
    def _limit(self) -> float:
        return float(np.quantile(self._ratios(self._held_out[:])[0], BASE_RATE, method="weibull"))

    def _ratios(self, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also returns the number of each one's nearest training example."""
        small = self._small(pictures)
        both = [x.reshape(len(x), -1) for x in (small, small[:, :, ::-1])]
        kept, nearest = np.zeros((len(small), 0), np.float32), np.zeros(len(small), int)
        with progress("Looking for copies", len(self._train), "examples") as bar:
            for start in range(0, len(self._train), _ROWS_AT_ONCE):
                block = self._small(self._train[start : start + _ROWS_AT_ONCE])
                block = block.reshape(len(block), -1)
                products = np.maximum(*(x @ block.T for x in both))
                squares = np.sum(both[0] ** 2, 1)[:, None] + np.sum(block**2, 1) - 2 * products
                is_nearer = squares.min(axis=1) < kept.min(axis=1, initial=np.inf)
                nearest = np.where(is_nearer, start + squares.argmin(axis=1), nearest)
                kept = np.sort(np.hstack([kept, squares]), axis=1)[:, :_NEIGHBOURS]
                bar.advance(len(block))
        distances = np.sqrt(kept.clip(0))
        return distances[:, 0] / np.maximum(distances.mean(axis=1), 1e-6), nearest

    def _small(self, pictures: np.ndarray) -> np.ndarray:
        shown, factor = (
            images.to_picture(pictures, self._levels),
            -(-max(pictures.shape[1:3]) // _SIDE),
        )
        if factor > 1:
            shown = np.stack(
                [np.atleast_3d(np.array(images.to_pillow(x).reduce(factor))) for x in shown]
            )
        return shown.astype(np.float32) / 127.5 - 1
