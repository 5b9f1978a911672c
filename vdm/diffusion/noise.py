"""Random keys and noise that belong to an example, whichever device or batch it is in."""

import enum
from typing import Any

import jax
from jax.typing import ArrayLike


def normal(keys: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns standard normal noise of `shape` for each key."""
    return jax.vmap(lambda key: jax.random.normal(key, shape))(keys)


def fold_in(keys: jax.Array, number: int | jax.Array) -> jax.Array:
    """Returns an independent key from each key, for the use that `number` stands for."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def stratified(
    group_key: jax.Array, place: ArrayLike, group_size: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns the key and the uniform number of the example at `place` in a group.

    The group's numbers are (u + place/size) mod 1: each is uniform, and together they are evenly
    spread (Kingma et al. 2021, appendix I.1).
    """
    offset_key, example_key = jax.random.split(group_key)
    uniform = (jax.random.uniform(offset_key) + place / group_size) % 1
    return jax.random.fold_in(example_key, place), uniform


class RandomStream(enum.IntEnum):
    """Keeps equal seeds for different uses from sharing any numbers."""

    WEIGHTS = 0
    TRAINING = 1
    EVALUATION = 2
    SAMPLING = 3


def stream_key(seed: Any, stream: RandomStream) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), int(stream))
