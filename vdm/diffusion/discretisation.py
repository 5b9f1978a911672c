"""Maps from discrete levels to values, and decoders back.

VDM's is in section 3.3 of Kingma et al. (2021), and DDPM's in that of Ho et al. (2020).
"""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy import special

from vdm.diffusion.fusion import barrier

# With levels this many deviations apart and |ε| ≤ 6, those more than three away weigh under e^−32.
_NEAR, _DEVIATIONS_APART = 3, 4
# In squared spacings. At the wide one, the grid moves a mean by under 0.005 spacings.
_LEAST_VARIANCE, _WIDE_VARIANCE = 1e-4, 0.35


@dataclasses.dataclass(frozen=True)
class VdmLevels:
    """`count` levels at the centres of equal bins of [−1, 1] (Kingma et al. 2021).

    `values(levels)` maps whole numbers of [n, …] to x.
    The decoder sees y = z₀/α₀ = x + e^(γ₀/2)·ε, and p(k | y) ∝ exp(−½(y − x_k)²·e^(−γ₀)).
    """

    count: int
    denoises: ClassVar[bool] = False  # It decodes y itself, and not the network's x̂.

    @property
    def spacing(self) -> float:
        return 2 / self.count

    def values(self, levels: jax.Array) -> jax.Array:
        return 2 * (jnp.asarray(levels, float) + 0.5) / self.count - 1

    def log_prob(self, levels: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
        """Returns log p(levels | y) for each value, where y was drawn with the noise `eps`.

        A `gamma_0` that is a Python float spares compiling the form that it doesn't need.
        """
        levels, spacing = jnp.asarray(levels, float), self.spacing

        # (y − x_k)/e^(γ₀/2) comes from the whole number of levels between them: forming y first
        # would round away the low bits of the noise.
        def among(others: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
            gaps = (levels - others) * (spacing * jnp.exp(-gamma_0 / 2))
            exists = (others >= 0) & (others < self.count)
            return -jax.nn.logsumexp(-gaps * (eps + gaps / 2), axis=0, where=exists)

        def steps(first: int, last: int) -> jax.Array:
            return jnp.arange(first, last + 1).reshape(-1, *[1] * levels.ndim)

        near = functools.partial(among, levels + steps(-_NEAR, _NEAR))
        every = functools.partial(among, steps(0, self.count - 1))
        is_narrow = gamma_0 <= 2 * math.log(spacing / _DEVIATIONS_APART)
        if isinstance(is_narrow, bool):
            return (near if is_narrow else every)(eps, gamma_0)
        # Without `checkpoint`, either branch would fill in the other's residuals.
        return jax.lax.cond(is_narrow, jax.checkpoint(near), jax.checkpoint(every), eps, gamma_0)

    def weights(self, levels: np.ndarray, centre: np.ndarray, deviation: float) -> Any:
        """Returns the decoder's probabilities up to a factor, in float64, for an entropy coder."""
        exponents = -0.5 * (((levels + 0.5) * self.spacing - 1 - centre) / deviation) ** 2
        return np.exp(exponents - exponents.max(axis=-1, keepdims=True))

    def posterior_mean(self, mean: jax.Array, variance: jax.Array) -> jax.Array:
        """Returns the mean of the levels' values, each weighted by a normal density at it.

        Where that density is wide, this is the density's own mean, held within the levels.
        """
        mean, variance = (mean + 1) * self.count / 2 - 0.5, variance * (self.count / 2) ** 2
        inside = jnp.clip(mean, 0, self.count - 1)
        nearest = jnp.round(inside)
        total, pull = jnp.ones(()), jnp.zeros(())
        precision = 1 / (variance + _LEAST_VARIANCE)
        # Or a CPU would compute these again for each neighbour, one value at a time.
        mean, nearest, precision = barrier((mean, nearest, precision))
        for step in (-2, -1, 1, 2):
            exists = (nearest + step >= 0) & (nearest + step < self.count)
            exponent = step * (mean - nearest - step / 2) * precision
            weight = jnp.exp(jnp.where(exists, exponent, -jnp.inf))
            total, pull = total + weight, pull + step * weight
        return self.values(jnp.where(variance < _WIDE_VARIANCE, nearest + pull / total, inside))

    def most_likely(self, y: jax.Array) -> jax.Array:
        nearest = jnp.floor((y + 1) * self.count / 2)
        return jnp.clip(nearest, 0, self.count - 1).astype(jnp.int32)

    def draw(self, key: jax.Array, y: jax.Array, gamma_0: jax.Array) -> jax.Array:
        distances = y[..., None] - self.values(jnp.arange(self.count))
        return jax.random.categorical(key, -0.5 * distances**2 * jnp.exp(-gamma_0))


@dataclasses.dataclass(frozen=True)
class DdpmLevels:
    """`count` levels from −1 to 1. Each gets the mass that a normal density around x̂(z₀), of
    deviation e^(γ₀/2), has in its bin. The outer bins are open."""

    count: int
    denoises: ClassVar[bool] = True

    @property
    def spacing(self) -> float:
        return 2 / (self.count - 1)

    def values(self, levels: jax.Array) -> jax.Array:
        return 2 * jnp.asarray(levels, float) / (self.count - 1) - 1

    def nearest(self, values: jax.Array) -> jax.Array:
        levels = jnp.round((jnp.clip(values, -1, 1) + 1) * (self.count - 1) / 2)
        return levels.astype(np.min_scalar_type(self.count - 1))

    def log_prob(self, levels: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
        """Returns each value's log p(levels | z₀), where x̂ is `eps` deviations above the truth."""
        half = self.spacing / 2 * jnp.exp(-gamma_0 / 2)
        low = jnp.where(levels == 0, -jnp.inf, -eps - half)
        high = jnp.where(levels == self.count - 1, jnp.inf, half - eps)
        # Mirrored into the lower tail, where the logarithm keeps its digits.
        low, high = jnp.minimum(low, -high), jnp.minimum(high, -low)
        return log_ndtr(high) + jnp.log(-jnp.expm1(log_ndtr(low) - log_ndtr(high)))

    def weights(self, levels: np.ndarray, centre: np.ndarray, deviation: float) -> Any:
        """Returns the decoder's probabilities up to a factor, in float64, for an entropy coder."""
        gaps, half = (levels * self.spacing - 1 - centre) / deviation, self.spacing / 2 / deviation
        below = np.where(levels == 0, 0, special.ndtr(gaps - half))
        return np.where(levels == self.count - 1, 1, special.ndtr(gaps + half)) - below
