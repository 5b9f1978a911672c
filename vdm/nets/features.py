"""Fixed features of a network's inputs."""

import math

import jax
import jax.numpy as jnp


def gamma_features(gamma: jax.Array, gamma_min: float, gamma_max: float) -> jax.Array:
    """Slow sines and cosines, which change smoothly between the γ of a small batch."""
    angles = ((gamma - gamma_min) / (gamma_max - gamma_min))[:, None] * jnp.array([1.5, 3, 6, 12])
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def time_embedding(time: jax.Array, size: int, endpoint: bool = True) -> jax.Array:
    """Sines, then cosines, of `time` at frequencies that fall from 1 to 1/10,000, or without
    `endpoint` to one step short of it."""
    angles = time[:, None] * 10_000.0 ** -jnp.linspace(0, 1, size // 2, endpoint)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def place_embedding(rows: int, columns: int, size: int) -> jax.Array:
    """[rows·columns, size] sines and cosines of places in a unit square, so that a finer grid has
    the same layout. `size` is a multiple of 4."""
    centres = ((jnp.arange(count) + 0.5) / count for count in (rows, columns))
    frequencies = math.pi * 32.0 ** jnp.linspace(0, 1, size // 4)
    grids = jnp.meshgrid(*centres, indexing="ij")
    angles = jnp.hstack([grid.reshape(-1, 1) * frequencies for grid in grids])
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def to_patches(images: jax.Array, size: int) -> jax.Array:
    """Each square of `size` pixels becomes one pixel with that many more channels."""
    count, height, width, channels = images.shape
    squares = images.reshape(count, height // size, size, width // size, size, channels)
    return squares.swapaxes(2, 3).reshape(count, height // size, width // size, -1)


def from_patches(patches: jax.Array, size: int) -> jax.Array:
    count, rows, columns, _ = patches.shape
    squares = patches.reshape(count, rows, columns, size, size, -1)
    return squares.swapaxes(2, 3).reshape(count, rows * size, columns * size, -1)


def to_cubes(grids: jax.Array, size: int) -> jax.Array:
    """Each cube of `size` voxels of [n, x, y, z] becomes the channels of one cell."""
    count, cells = len(grids), grids.shape[1] // size
    cubes = grids.reshape(count, *(cells, size) * 3).transpose(0, 1, 3, 5, 2, 4, 6)
    return cubes.reshape(count, cells, cells, cells, -1)


def from_cubes(cubes: jax.Array, size: int) -> jax.Array:
    count, cells = cubes.shape[:2]
    grids = cubes.reshape(count, *[cells] * 3, *[size] * 3).transpose(0, 1, 4, 2, 5, 3, 6)
    return grids.reshape(count, *[cells * size] * 3)


def with_fourier_features(z: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Appends fast sines and cosines of each value, which let the network see its last bits."""
    angles = z[..., None] * (2 * math.pi * jnp.array(frequencies))
    angles = angles.reshape(*z.shape[:-1], z.shape[-1] * len(frequencies))
    return jnp.concatenate([z, jnp.sin(angles), jnp.cos(angles)], axis=-1)
