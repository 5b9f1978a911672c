"""Group normalisation (Wu and He 2018) of [n, height, width, channels], in float32 or more."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vdm.nets.kernels.choice import backend, widened
from vdm.nets.kernels.derivatives import with_backward

_MOST_CHANNELS_FOR_A_MATRIX = 4096
_EPSILON = 1e-6


def normalise(
    x: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, epsilon: float = _EPSILON
) -> jax.Array:
    mean, inverse = _moments(widened(x), groups, epsilon)
    return ((x - mean) * (inverse * scale) + bias).astype(x.dtype)


def norm_and_swish(
    x: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, epsilon: float = _EPSILON
) -> jax.Array:
    if backend() == "cpu" and x.dtype == jnp.float32:
        return _in_few_passes(x, scale, bias, groups=groups, epsilon=epsilon)
    return jax.nn.swish(normalise(x, scale, bias, groups, epsilon))


def _moments(x: jax.Array, groups: int, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """Returns each group's mean and 1/deviation."""
    mean, square = (_group_mean(_pixel_mean(power), groups) for power in (x, x * x))
    return mean, jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + epsilon)


def _pixel_mean(x: jax.Array) -> jax.Array:
    """Pixels come first, since a sum along the few channels of a group doesn't vectorise."""
    return x.mean(axis=(1, 2), keepdims=True)


def _group_mean(x: jax.Array, groups: int) -> jax.Array:
    channels = x.shape[-1]
    if backend() == "cpu" and channels <= _MOST_CHANNELS_FOR_A_MATRIX:
        # XLA would fuse the other form's indexing into the loop over pixels, and not vectorise it.
        group = np.arange(channels) // (channels // groups)
        return x @ np.float32((group[:, None] == group) * groups / channels)
    grouped = x.reshape(len(x), groups, -1)
    return jnp.broadcast_to(grouped.mean(axis=-1, keepdims=True), grouped.shape).reshape(x.shape)


def _forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, epsilon: float
) -> tuple[jax.Array, Any]:
    mean, inverse = _moments(x, groups, epsilon)
    return jax.nn.swish((x - mean) * (inverse * scale) + bias), (x, scale, bias, mean, inverse)


def _backward(saved: Any, cotangent: jax.Array, groups: int, **_: Any) -> tuple[jax.Array, ...]:
    """With u the normalised x and g its cotangent, x's is (g − mean(g) − u·mean(g·u))/deviation."""
    x, scale, bias, mean, inverse = jax.lax.optimization_barrier(saved)
    unit = (x - mean) * inverse
    y = unit * scale + bias
    gate = jax.nn.sigmoid(y)
    dy = cotangent * gate * (1 + y * (1 - gate))
    first = _pixel_mean(dy)
    second = (_pixel_mean(dy * x) - mean * first) * inverse
    centred = dy * scale - _group_mean(first * scale, groups)
    dx = (centred - unit * _group_mean(second * scale, groups)) * inverse
    pixels = x.shape[1] * x.shape[2]
    return dx, pixels * second.sum(axis=(0, 1, 2)), pixels * first.sum(axis=(0, 1, 2))


_in_few_passes = with_backward(lambda *x, **own: _forward(*x, **own)[0], _forward, _backward)
