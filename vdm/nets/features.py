"""Fixed features of a network's inputs."""

import itertools
import math

import jax
import jax.numpy as jnp


def gamma_features(gamma: jax.Array, gamma_min: float, gamma_max: float) -> jax.Array:
    """Returns slow sines and cosines, which change smoothly between the γ of a small batch."""
    angles = ((gamma - gamma_min) / (gamma_max - gamma_min))[:, None] * jnp.array([1.5, 3, 6, 12])
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def time_embedding(time: jax.Array, size: int, endpoint: bool = True) -> jax.Array:
    """Sines, then cosines, of `time` at frequencies that fall from 1 to 1/10,000, or without
    `endpoint` to one step short of it."""
    angles = time[:, None] * 10_000.0 ** -jnp.linspace(0, 1, size // 2, endpoint)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def place_embedding(counts: tuple[int, ...], size: int) -> jax.Array:
    """Returns [places, size] sines and cosines of a grid's places in a unit box, so that a finer
    grid has the same layout."""
    centres = ((jnp.arange(count) + 0.5) / count for count in counts)
    frequencies = math.pi * 32.0 ** jnp.linspace(0, 1, size // (2 * len(counts)))
    grids = jnp.meshgrid(*centres, indexing="ij")
    angles = jnp.hstack([grid.reshape(-1, 1) * frequencies for grid in grids])
    rest = jnp.zeros((len(angles), size - 2 * angles.shape[1]))
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles), rest])


def to_patches(x: jax.Array, size: int | tuple[int, ...]) -> jax.Array:
    """Each box of that size in [n, …, channels] becomes one place with that many more channels."""
    dims = x.ndim - 2
    sides = (size,) * dims if isinstance(size, int) else size
    counts = [length // side for length, side in zip(x.shape[1:-1], sides, strict=True)]
    boxes = x.reshape(len(x), *itertools.chain(*zip(counts, sides, strict=True)), -1)
    order = (0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 1, 2), 2 * dims + 1)
    return boxes.transpose(order).reshape(len(x), *counts, -1)


def from_patches(patches: jax.Array, size: int) -> jax.Array:
    count, *counts, _ = patches.shape
    dims = len(counts)
    order = (0, *(1 + axis + part * dims for axis in range(dims) for part in (0, 1)), 2 * dims + 1)
    boxes = patches.reshape(count, *counts, *[size] * dims, -1).transpose(order)
    return boxes.reshape(count, *(size * length for length in counts), -1)


def with_fourier_features(z: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Appends fast sines and cosines of each value, which let the network see its last bits."""
    angles = z[..., None] * (2 * math.pi * jnp.array(frequencies))
    angles = angles.reshape(*z.shape[:-1], z.shape[-1] * len(frequencies))
    return jnp.concatenate([z, jnp.sin(angles), jnp.cos(angles)], axis=-1)
