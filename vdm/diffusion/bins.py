"""DDPM's map from discrete levels to values, and its decoder back (Ho et al. 2020, §3.3)."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from scipy import special


@dataclasses.dataclass(frozen=True)
class Bins:
    """`count` levels from −1 to 1. Each gets the mass that a normal density around x̂(z₀), of
    deviation e^(γ₀/2), has in its bin. The outer bins are open."""

    count: int
    denoises: ClassVar[bool] = True

    @property
    def spacing(self) -> float:
        return 2 / (self.count - 1)

    def values(self, levels: jax.Array) -> jax.Array:
        return 2 * jnp.asarray(levels, float) / (self.count - 1) - 1

    def log_prob(self, levels: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
        """log p(levels | z₀) for each value, where x̂ is `eps` deviations above the truth."""
        half = self.spacing / 2 * jnp.exp(-gamma_0 / 2)
        low = jnp.where(levels == 0, -jnp.inf, -eps - half)
        high = jnp.where(levels == self.count - 1, jnp.inf, half - eps)
        # Mirrored into the lower tail, where the logarithm keeps its digits.
        low, high = jnp.minimum(low, -high), jnp.minimum(high, -low)
        return log_ndtr(high) + jnp.log(-jnp.expm1(log_ndtr(low) - log_ndtr(high)))

    def weights(self, levels: np.ndarray, centre: np.ndarray, deviation: float) -> Any:
        """The same for a coder: probabilities up to a factor, on the host and in float64."""
        gaps, half = (levels * self.spacing - 1 - centre) / deviation, self.spacing / 2 / deviation
        below = np.where(levels == 0, 0, special.ndtr(gaps - half))
        return np.where(levels == self.count - 1, 1, special.ndtr(gaps + half)) - below
