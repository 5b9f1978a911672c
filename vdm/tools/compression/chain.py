"""Bits-back coding along a diffusion's chain (Kingma et al. 2021, appendix N; Kingma, Abbeel and
Ho 2019).

With y = z/α, s = σ/α and c = 1 − s_k²/s_(k+1)²:

    q(y_(k+1) | y_k) = N(y_k, c·s_(k+1)²)        p(y_k | y_(k+1)) = N(y_(k+1) − c·s_(k+1)·ε̂, c·s_k²)

With m, the network's mean of (ε − ε̂)², the variance of p gains c²·s_(k+1)²·m.

Encoding draws y₀ from the stack, pushes x, and then for each step draws y_(k+1) and pushes y_k.
The draws take back what the pushes cost beyond the bound. Each y_k lies on a lattice about as
coarse as its own step, so a draw takes few bits, and few are needed to start.
"""

import decimal
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vdm.diffusion.bound import DdpmLevels, VdmLevels
from vdm.tools.compression.pieces import Batch, PredictNoise
from vdm.tools.compression.stack import OutOfRangeError, Stack, entropy, window

# Near means within this share of the grid's spacing. That is 4e-9 for ε̂, and 2e-12 for γ.
_MARGIN = 2.0**-23
# The spacing for ε̂ costs Δγ·spacing²/24 nats a value whatever T is, or 0.001 bits.
_NOISE, _GAMMA, _WEIGHT = 2.0**-5, 2.0**-16, 2.0**-14
_DIGITS = decimal.Context(prec=40)


class Rounding:
    """Makes numbers that each machine computes slightly differently the same on all of them.

    They are computed in float64, and rounded to a grid that is far coarser than their error. Only a
    number that lies very near the middle between two grid points could round either way. The
    encoder lists those few, and both sides then take that middle itself.

    `middles` holds each listed number's place: the call that gave it, and its index there.
    """

    def __init__(self, middles: Iterable[Iterable[int]] | None = None) -> None:
        """Without `middles` it is the encoder's, and finds them."""
        self._is_encoding = middles is None
        self._by_call: dict[int, list[int]] = {}
        for call, index in middles or ():
            self._by_call.setdefault(call, []).append(index)

    @property
    def middles(self) -> list[list[int]]:
        return [[call, index] for call, indices in self._by_call.items() for index in indices]

    def __call__(self, values: np.ndarray, spacing: float, call: int) -> np.ndarray:
        scaled = values / spacing
        rounded, middle = np.rint(scaled), np.floor(scaled) + 0.5
        if self._is_encoding and (near := np.flatnonzero(np.abs(scaled - middle) < _MARGIN)).size:
            self._by_call[call] = near.tolist()
        listed = [index for index in self._by_call.get(call, ()) if index < values.size]
        rounded.flat[listed] = middle.flat[listed]
        return rounded * spacing

    def weights(self, weights: np.ndarray, call: int) -> np.ndarray:
        """Rounds rows of probabilities, which are known up to a factor."""
        return self(weights / weights.max(axis=1, keepdims=True), _WEIGHT, call)

    @staticmethod
    def exp(x: float) -> float:
        """Returns exp(x) with the same last bit everywhere, which the C library doesn't promise."""
        return float(_DIGITS.exp(decimal.Decimal(x)))

    @staticmethod
    def expm1(x: float) -> float:
        return float(_DIGITS.subtract(_DIGITS.exp(decimal.Decimal(x)), 1))


# A step's deviation, in spacings of its lattice. Halving the spacing adds two initial bits.
_FINENESS = 0.6
_LEAST_RISE = 1e-5  # of γ. A learned schedule's flat stretch is one step


class Chain:
    def __init__(
        self,
        gammas: Sequence[float],
        network: PredictNoise,
        decoder: VdmLevels | DdpmLevels,
        is_wide: bool,
        rounded: Rounding,
        errors: np.ndarray | None = None,
    ) -> None:
        """`errors` are m at each γ."""
        self._rounded, self._first_call = rounded, 0
        gammas = rounded(np.array(gammas, float), _GAMMA, -1).tolist()
        errors = np.zeros(len(gammas)) if errors is None else errors
        errors = rounded(errors, _GAMMA, -2)
        self.gammas = kept = [gammas[0]]
        self._errors = []  # Each is that at the upper end of a step.
        for gamma, error in zip(gammas[1:], errors[1:].tolist(), strict=True):
            if gamma - kept[-1] > _LEAST_RISE:
                kept.append(gamma)
                self._errors.append(error)
        self._network, self.decoder = network, decoder
        self._noise = [rounded.exp(gamma / 2) for gamma in kept]
        self._alpha = [1 / math.sqrt(1 + s * s) for s in self._noise]
        self._c = [-rounded.expm1(low - high) for low, high in itertools.pairwise(kept)]
        least = map(min, [1.0, *self._c], [*self._c, 1.0])
        self._spacing = [
            s * math.sqrt(c) / _FINENESS for s, c in zip(self._noise, least, strict=True)
        ]
        self._is_wide = is_wide

    @property
    def initial_bits(self) -> float:
        """The bits per value that the first two draws take, before any latent is pushed."""
        return entropy(self._noise[0] / self._spacing[0]) + entropy(_FINENESS)

    def begin_batch(self, number: int, batch: Batch) -> None:
        """The rounding knows a call by its batch and its step, which both sides share."""
        self._first_call, self._batch = number * (len(self.gammas) + 1), batch

    def encode(self, stack: Stack, levels: np.ndarray, on_step: Callable[[], None]) -> None:
        latent = stack.draw(*self._start(levels))
        stack.push_among(levels, *self._candidates(latent))
        for k in range(len(self._c)):
            above = stack.draw(*self._up(latent, k))
            stack.push(latent, *self._down(above, k))
            latent = above
            on_step()
        stack.push(latent, *self._prior())

    def decode(self, stack: Stack, on_step: Callable[[], None]) -> np.ndarray:
        above = stack.pop(*self._prior())
        for k in reversed(range(len(self._c))):
            latent = stack.pop(*self._down(above, k))
            stack.give_back(above, *self._up(latent, k))
            above = latent
            on_step()
        levels = stack.pop_among(*self._candidates(above))
        if levels.max() >= self.decoder.count:
            raise OutOfRangeError
        stack.give_back(above, *self._start(levels))
        return levels

    def _start(self, levels: np.ndarray) -> tuple[np.ndarray, float]:
        x = (levels - (self.decoder.count - 1) / 2) * self.decoder.spacing
        return self._on_lattice(x, self._noise[0], 0)

    def _up(self, latent: np.ndarray, k: int) -> tuple[np.ndarray, float]:
        deviation = self._noise[k + 1] * math.sqrt(self._c[k])
        return self._on_lattice(latent * self._spacing[k], deviation, k + 1)

    def _down(self, above: np.ndarray, k: int) -> tuple[np.ndarray, Any]:
        s, alpha, c, y = self._noise, self._alpha, self._c[k], above * self._spacing[k + 1]
        eps = self._rounded_noise(y, k + 1)
        deviation: Any = s[k + 1] * alpha[k + 1] / alpha[k] if self._is_wide else s[k]
        if self._errors[k]:
            deviation = np.sqrt(s[k] * s[k] + c * s[k + 1] * s[k + 1] * self._error(y, eps, k))
        return self._on_lattice(y - c * s[k + 1] * eps, deviation * math.sqrt(c), k)

    def _error(self, y: np.ndarray, eps: np.ndarray, k: int) -> Any:
        """Returns m for step k: one number, or one for each value."""
        return self._errors[k]

    def _prior(self) -> tuple[np.ndarray, float]:
        return self._on_lattice(np.zeros(self._batch.values), 1 / self._alpha[-1], -1)

    def _candidates(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first of the levels near each value, and the decoder's weights for them."""
        decoder, deviation = self.decoder, self._noise[0]
        centre = latent * self._spacing[0]
        if decoder.denoises:
            centre = centre - deviation * self._rounded_noise(centre, 0)
        if not np.isfinite(centre).all():
            raise OutOfRangeError
        width = min(2 * window(deviation / decoder.spacing) + 1, decoder.count)
        first = np.rint(centre / decoder.spacing + (decoder.count - width) / 2)
        first = first.clip(0, decoder.count - width).astype(np.int64)
        weights = decoder.weights(first[:, None] + np.arange(width), centre[:, None], deviation)
        return first, self._rounded.weights(weights, self._first_call + len(self.gammas))

    def _predicted(self, y: np.ndarray, k: int) -> np.ndarray:
        return self._batch.predict_noise(self._network, self._alpha[k] * y, self.gammas[k])

    def _rounded_noise(self, y: np.ndarray, k: int) -> np.ndarray:
        return self._rounded(self._predicted(y, k), _NOISE, self._first_call + k)

    def _on_lattice(self, mean: np.ndarray, deviation: Any, k: int) -> tuple[np.ndarray, Any]:
        return mean / self._spacing[k], deviation / self._spacing[k]
