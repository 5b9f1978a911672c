"""Importance sampling of t, from a density that is constant within equal bins.

Each draw is weighted by one over its density, so the mean stays the same for any density.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BINS = 100
# Of the draws, those that are uniform. No weight is above its inverse.
_UNIFORM_SHARE = 0.03
_DECAY = 0.999


class Times(NamedTuple):
    t: jax.Array
    weight: jax.Array


def draw(uniforms: jax.Array, masses: jax.Array) -> Times:
    """Draws times from a density over bins, with their importance weights.

    `masses` are the bins' shares, up to a factor. If all are zero, they are equal.
    """
    masses = jax.lax.stop_gradient(masses) + jnp.finfo(jnp.float32).tiny * BINS
    shares = (1 - _UNIFORM_SHARE) * (masses / masses.sum()) + _UNIFORM_SHARE / BINS
    starts = jnp.cumsum(shares) - shares
    index = jnp.sum(uniforms[:, None] >= starts[1:], axis=1)
    within = jnp.clip((uniforms - starts[index]) / shares[index], 0, 1)
    return Times((index + within) / BINS, 1 / (BINS * shares[index]))


def edges() -> jax.Array:
    return jnp.linspace(0, 1, BINS + 1)


def bump(gamma_at_edges: jax.Array, centre: float, deviation: float) -> jax.Array:
    """Returns the masses of a normal density of γ."""
    middles = (gamma_at_edges[1:] + gamma_at_edges[:-1]) / 2
    density = jax.nn.softmax(-0.5 * ((middles - centre) / deviation) ** 2)
    return density * jnp.maximum(jnp.diff(gamma_at_edges), 0)


def no_moments() -> dict[str, jax.Array]:
    return {"count": jnp.zeros(BINS), "squares": jnp.zeros(BINS)}


def moments(t: jax.Array, losses: jax.Array) -> dict[str, jax.Array]:
    """Sums by bin, of losses that have no importance weight."""
    member = jax.nn.one_hot(jnp.minimum(t * BINS, BINS - 1).astype(int), BINS)
    return {"count": member.sum(axis=0), "squares": jnp.sum(member * losses[:, None] ** 2, axis=0)}


def remembered(past: dict[str, jax.Array], new: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(lambda old, more: _DECAY * old + more, past, new)


def least_variance(past: dict[str, jax.Array]) -> jax.Array:
    """Masses in proportion to the loss's root mean square, which minimises the variance.

    A bin without draws takes the largest, and so soon gets some.
    """
    is_seen = past["count"] > 0
    size = jnp.sqrt(past["squares"] / jnp.where(is_seen, past["count"], 1))
    return jnp.where(is_seen, size, size.max())


def in_bins(t: jax.Array, count: int) -> jax.Array:
    """Returns [n, count] with a 1 in the bin of each time, among equal bins of [0, 1]."""
    return jax.nn.one_hot(jnp.minimum(t * count, count - 1).astype(int), count)


def bin_centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count
