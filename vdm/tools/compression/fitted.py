"""The chain of a continuous-time model, fitted to the pictures so that few steps lose little.

A step down is normal, with one variance for all values. It loses bits wherever the network's true
errors are unequal, or go together. Four things take most of that loss away.

- The steps lie where they save the most, and each has the best variance (Bao et al. 2022).
- The latents are a DCT of the colours and of blocks of 4×4, whose errors hardly go together.
- Each latent has its own variance. E[(ε − ε̂)²] = 1 − E[ε̂²], so ε̂ itself says how the error varies
  by frequency and by window. It is also larger where x̂ has more detail.
- Where the noise is below a third of a level, x̂ leaves little doubt, and one step does the rest.
"""

import math
from collections.abc import Sequence

import numpy as np

from vdm.data import windows
from vdm.diffusion.bound import DdpmLevels, VdmLevels
from vdm.tools.compression.block_dct import BlockDct
from vdm.tools.compression.chain import Chain, Rounding
from vdm.tools.compression.pieces import Batch, Piece, PredictNoise
from vdm.tools.compression.stack import OutOfRangeError

_LAST_NOISE = 0.32  # in levels
_CANDIDATES, _FINE_SPACING = 4, 2.0**-9
# How the error's log-odds move with the detail in a block, with that in the value itself, and with
# its window's mean of ε̂². These were fitted on training pictures of CIFAR-10 and of Kodak.
_BY_BLOCK, _BY_VALUE, _BY_WINDOW = 0.3, 0.5, -2.3
# The least weights of a level that is near y, and of any other, where x̂ rules it out.
_NEAR_Y, _FAR_FROM_Y = 0.004, 1e-5


class FittedChain(Chain):
    def begin_batch(self, number: int, batch: Batch) -> None:
        super().begin_batch(number, batch)
        self._dct = BlockDct(batch)

    def _start(self, levels: np.ndarray) -> tuple[np.ndarray, float]:
        mean, deviation = super()._start(levels)
        return self._dct(mean), deviation

    def _predicted(self, y: np.ndarray, k: int) -> np.ndarray:
        return self._dct(super()._predicted(self._dct.inverse(y), k))

    def _error(self, y: np.ndarray, eps: np.ndarray, k: int) -> np.ndarray:
        # The squares are on a coarse grid, and so their sums are exact in any order.
        squares = np.square(eps.clip(-8, 8))
        detail = np.square(_on_grid(y / self._noise[k + 1] - eps).clip(-512, 512))
        groups = zip(*map(self._dct.groups, (squares, detail)), self._dct.windows, strict=True)
        errors = (_errors(self._errors[k], squares.mean(), *group) for group in groups)
        return np.concatenate([x.reshape(len(x), -1) for x in errors], axis=1).ravel()

    def _candidates(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The two levels around x̂ share its weight, so that their mean is x̂."""
        count, y = self.decoder.count, latent * self._spacing[0]
        eps = self._rounded(self._predicted(y, 0), _FINE_SPACING, self._first_call)
        y, x = (
            (self._dct.inverse(value) / self.decoder.spacing + (count - 1) / 2)[:, None]
            for value in (y, y - self._noise[0] * eps)
        )
        if not np.isfinite(x).all():
            raise OutOfRangeError
        x, width = x.clip(0, count - 1), min(_CANDIDATES, count)
        first = (np.floor(x) - 1).clip(0, count - width)
        levels = first + np.arange(width)
        least = np.maximum(_NEAR_Y * (1.5 - np.abs(levels - y)), _FAR_FROM_Y)
        return first.ravel().astype(np.int64), np.maximum(1 - np.abs(levels - x), least)


def _errors(
    m: float, mean_square: float, squares: np.ndarray, detail: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """Returns each value's m. `squares` of ε̂ and of x̂/σ are [channels, frequencies, blocks], and
    `owners` are the blocks' windows."""
    if not len(owners):
        return squares
    _, frequencies, blocks = squares.shape
    usual = squares.mean(axis=2, keepdims=True)
    of_channel = squares.mean(axis=(1, 2), keepdims=True)
    # Where m is as small as the noise in those means, they say little.
    base = m - m * m / (m * m + 2 / (frequencies * blocks)) * (of_channel - mean_square)
    base = base - m * m / (m * m + 2 / blocks) * (usual - of_channel)
    base = base.clip(min(m, 0.05) / 2, max(m, 1.3))

    counts = frequencies * np.bincount(owners).clip(1)
    by_window = np.stack([np.bincount(owners, x) for x in squares.sum(axis=1)]) / counts
    by_window = (by_window - of_channel[:, 0]).clip(-0.5, 0.5)
    detail[:, 0] = 0  # A block's mean is no detail.
    change = _BY_VALUE * _relative(detail) + _BY_WINDOW * by_window[:, None, owners]
    change += _BY_BLOCK * _relative(detail.mean(axis=1, keepdims=True))
    return np.maximum(base + base * np.maximum(1 - base, 0.15) * change, base / 5)


def _relative(power: np.ndarray) -> np.ndarray:
    """A fourth root stands for a logarithm, which machines round differently."""
    roots = _on_grid(4 * np.sqrt(np.sqrt(power + 0.05)))
    return roots / roots.mean(axis=2, keepdims=True) - 1


def _on_grid(values: np.ndarray) -> np.ndarray:
    return np.rint(16 * values) / 16


def ends_for(ends: tuple[float, float], decoder: VdmLevels | DdpmLevels) -> tuple[float, float]:
    """Returns the range of γ that a fitted chain covers, of the model's own range."""
    least = round(2 * math.log(_LAST_NOISE * decoder.spacing), 3)
    return (least, ends[1]) if ends[0] < least < ends[1] - 1 else ends


# The steps and their variances follow from m(γ), which the file stores as a few whole numbers. A
# step down by Δ with the best variance costs ½·log(1 + m·expm1(Δ)) nats a value. That exceeds
# the continuous bound by about ¼·Δ²·(m − m² + m′), and the sum of those excesses is least where Δ
# is proportional to one over the root of the bracket.

KNOTS = 33  # They are evenly spaced in γ.
LARGEST_ERROR = 400  # This is the greatest size of a stored number, which is 32·log m.
_PER_NAT = 32
_VALUES_MEASURED, _MOST_PIECES_MEASURED = 2**16, 64
# As a share of m. The bracket is zero for Gaussian data, and its estimate can be below that.
_LEAST_EXCESS = 0.1


def calibrate(
    network: PredictNoise,
    decoder: VdmLevels | DdpmLevels,
    ends: tuple[float, float],
    pictures: Sequence[np.ndarray],
    window: Sequence[int],
) -> list[int]:
    """Returns m at each knot, as it is stored. All get the same noise, so that m is smooth."""
    random, areas = np.random.default_rng(0), np.cumsum([x.size for x in pictures])
    count = np.clip(min(_VALUES_MEASURED, areas[-1]) // math.prod(window), 1, _MOST_PIECES_MEASURED)
    pieces = []
    for number in np.searchsorted(areas, (np.arange(count) + 0.5) / count * areas[-1]):
        size = np.minimum(whole := pictures[number].shape[:2], window[:2])
        corner = random.integers(whole - size + 1)
        pieces.append(Piece(number, *(corner - corner % windows.alignment(window)), *size))
    batch = Batch(pieces, window, decoder)
    values = (batch.levels(pictures) - (decoder.count - 1) / 2) * decoder.spacing
    draws = random.normal(size=values.shape)

    def mean_square(gamma: float) -> float:
        deviation = np.exp(gamma / 2)
        noisy = (values + deviation * draws) / np.hypot(1, deviation)
        return float(np.mean((draws - batch.predict_noise(network, noisy, gamma)) ** 2))

    errors = np.array([mean_square(gamma) for gamma in np.linspace(*ends, KNOTS)])
    if not np.isfinite(errors).all():
        raise OutOfRangeError
    stored = np.rint(_PER_NAT * np.log(errors + 1e-30)).clip(-LARGEST_ERROR, LARGEST_ERROR)
    return stored.astype(int).tolist()


def fitted_steps(
    stored: Sequence[int], ends: tuple[float, float], steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns γ and m at each of the `steps` + 1 latents."""
    knots = np.linspace(*ends, KNOTS)
    errors = np.array([Rounding.exp(x / _PER_NAT) for x in stored])
    middle = (errors[1:] + errors[:-1]) / 2
    excess = middle - middle * middle + np.diff(errors) / np.diff(knots)
    density = np.sqrt(np.maximum(excess, _LEAST_EXCESS * np.minimum(middle, 1)))
    cumulative = np.append(0, np.cumsum(density))
    gammas = np.interp(np.linspace(0, cumulative[-1], steps + 1), cumulative, knots)
    return gammas, np.interp(gammas, knots, errors)
