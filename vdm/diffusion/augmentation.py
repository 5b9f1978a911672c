"""Geometric augmentation that the network is told of (Karras et al. 2022, appendix F.2).

Sampling tells it that there is none, so none of it shows in the samples.
"""

import jax
import jax.numpy as jnp
from jax.scipy import ndimage

LABELS = 9
_OCTAVES, _SHIFT = 0.2, 1 / 8


def augmented(x: jax.Array, keys: jax.Array, rate: float) -> tuple[jax.Array, jax.Array]:
    """Returns x of [n, height, width, channels] transformed, and [n, LABELS] that say how.

    Half are mirrored. Each of turning upside down, zooming, rotating, stretching and shifting is
    applied at that rate.
    """
    return jax.vmap(lambda image, key: _one(image, key, rate))(x, keys)


def _one(image: jax.Array, key: jax.Array, rate: float) -> tuple[jax.Array, jax.Array]:
    choices, normals, angles = jax.random.split(key, 3)
    odds = jnp.array([0.5, rate / 2, rate, rate, rate, rate])
    mirror, upend, zooms, turns, stretches, shifts = 1.0 * jax.random.bernoulli(choices, odds)
    sizes = jax.random.normal(normals, (4,)) * jnp.stack([zooms, stretches, shifts, shifts])
    (zoom, stretch), shift = sizes[:2], sizes[2:]
    turn, axis = jax.random.uniform(angles, (2,), minval=-jnp.pi, maxval=jnp.pi)
    turn, axis = turns * turn, stretches * axis

    # As complex numbers about the centre, these are the places that the new pixels are read from.
    height, width, _ = image.shape
    rows, columns = jnp.mgrid[:height, :width]
    centre = complex(width - 1, height - 1) / 2
    places = columns + 1j * rows - centre - _SHIFT * (width * shift[0] + 1j * height * shift[1])
    places = _scaled(places * jnp.exp(-1j * axis), *2 ** (_OCTAVES * stretch * jnp.array([-1, 1])))
    places *= jnp.exp(1j * (axis - turn)) / 2 ** (_OCTAVES * zoom)
    places = centre + _scaled(places, 1 - 2 * mirror, 1 - 2 * upend)

    def read(plane: jax.Array) -> jax.Array:
        return ndimage.map_coordinates(plane, [places.imag, places.real], 1, "reflect")

    labels = [mirror, upend, zoom, jnp.cos(turn) - 1, jnp.sin(turn)]
    labels += [stretch * jnp.cos(axis), stretch * jnp.sin(axis), *shift]
    return jax.vmap(read, -1, -1)(image), jnp.stack(labels)


def _scaled(places: jax.Array, across: jax.Array, down: jax.Array) -> jax.Array:
    return across * places.real + 1j * down * places.imag
