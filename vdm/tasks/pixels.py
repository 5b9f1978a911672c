"""DDPM's map between levels and values, which puts the outermost levels at ±1."""

import jax
import jax.numpy as jnp
import numpy as np

from vdm.data.source import Source


def spec(source: Source) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(source.image_shape, np.min_scalar_type(source.levels - 1))


def to_values(images: jax.Array, source: Source) -> jax.Array:
    return 2 * jnp.asarray(images, float) / (source.levels - 1) - 1


def to_levels(values: jax.Array, source: Source) -> jax.Array:
    levels = jnp.round((jnp.clip(values, -1, 1) + 1) * (source.levels - 1) / 2)
    return levels.astype(spec(source).dtype)
