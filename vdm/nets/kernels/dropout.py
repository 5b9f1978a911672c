"""Dropout with one key per example."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from vdm.nets.kernels.choice import backend

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def drop(x: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    keep, shape = 1 - rate, x.shape[1:]
    if backend() == "cpu" and _is_threefry(keys):
        # `bernoulli` compares 23 bits, as a fraction, with the probability.
        limit = math.ceil(float(np.float32(keep)) * 2**23)
        # In a loop, or XLA would compute the bits anew for each of the mask's three readers.
        kept = jax.lax.map(lambda key: _threefry_bits(key, math.prod(shape)) >> 9 < limit, keys)
        kept = kept.reshape(x.shape)
    else:
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, keep, shape))(keys)
    return jnp.where(kept, x / keep, 0)


def _is_threefry(keys: jax.Array) -> bool:
    return jax.random.key_impl(keys) == "threefry2x32" and jax.threefry_partitionable.value


@jax.jit(static_argnums=1)
def _threefry_bits(key: jax.Array, count: int) -> jax.Array:
    """Returns what `jax.random.bits` does, in one pass.

    That is Threefry-2×32, of Salmon et al. (2011).

    On a CPU JAX runs it as a loop, each turn of which goes through memory.
    """
    first, second = jax.random.key_data(key)
    words = (first, second, first ^ second ^ _PARITY)
    a, b = first, second + jnp.arange(count, dtype=jnp.uint32)
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + words[turn % 3], b + words[(turn + 1) % 3] + turn
    return a ^ b
