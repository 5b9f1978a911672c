"""VDM's map from discrete levels to values, and its decoder back (Kingma et al. 2021, §3.3)."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Levels:
    """`count` levels at the centres of equal bins of [−1, 1].

    The decoder sees y = z₀/α₀ = x + e^(γ₀/2)·ε, and p(k | y) ∝ exp(−½(y − x_k)²·e^(−γ₀)).
    """

    count: int

    def values(self, levels: jax.Array) -> jax.Array:
        return 2 * (jnp.asarray(levels, float) + 0.5) / self.count - 1

    def log_prob(self, levels: jax.Array, eps: jax.Array, gamma_0: jax.Array) -> jax.Array:
        """log p(levels | y) for each value, where y was drawn with the noise `eps`."""
        # (y − x_k)/e^(γ₀/2), from the whole number of levels between them: forming y first would
        # round away the low bits of the noise.
        gaps = jnp.asarray(levels, float)[..., None] - jnp.arange(self.count)
        distances = eps[..., None] + gaps * (2 / self.count * jnp.exp(-gamma_0 / 2))
        return -jax.nn.logsumexp(0.5 * (eps[..., None] ** 2 - distances**2), axis=-1)

    def most_likely(self, y: jax.Array) -> jax.Array:
        nearest = jnp.floor((y + 1) * self.count / 2)
        return jnp.clip(nearest, 0, self.count - 1).astype(jnp.int32)

    def draw(self, key: jax.Array, y: jax.Array, gamma_0: jax.Array) -> jax.Array:
        distances = y[..., None] - self.values(jnp.arange(self.count))
        return jax.random.categorical(key, -0.5 * distances**2 * jnp.exp(-gamma_0))
