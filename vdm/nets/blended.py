"""The layers of the gated networks, whose weights are made for each image.

An image has a thousand pixels but one γ, so what is computed once per image is almost free. Each
layer therefore blends several kernels by γ and by the conditioning, as in CondConv (Yang et al.
2019), and rescales the blend's inputs. Activations are [n, channels, pixels].
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vdm.nets import kernels

_ZEROS = nn.initializers.zeros


class Setting(NamedTuple):
    """What an image's layers are made from."""

    code: jax.Array  # [n, code_size + 1], ending in 1
    blend: jax.Array  # [n, kernels]


class BlendedLayer(nn.Module):
    """A product with each pixel's channels. Unless bare, it has input gains.

    Without `has_bias` it saves two passes over its output.
    """

    features: int
    taps: int = 1
    starts_at_zero: bool = False
    is_bare: bool = False
    has_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, setting: Setting) -> jax.Array:
        code, blend = setting
        inputs = x.shape[1]
        init = _ZEROS if self.starts_at_zero else _first_kernel_alone
        choices = self.param("kernels", init, (blend.shape[1], self.features, inputs))
        kernel = jnp.tensordot(blend, choices, axes=1)
        if self.is_bare:
            return kernel.astype(x.dtype) @ x
        gains = code @ self.param("gains", _ZEROS, (code.shape[1], inputs // self.taps))
        kernel *= 1 + jnp.tile(gains[:, None], self.taps)
        if not self.has_bias:
            return kernel.astype(x.dtype) @ x
        shifts = code @ self.param("shifts", _ZEROS, (code.shape[1], self.features))
        return kernel.astype(x.dtype) @ x + shifts[..., None].astype(x.dtype)


def _first_kernel_alone(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape).at[0].set(jax.random.normal(key, shape[1:]) / shape[2] ** 0.5)


def normalised(x: jax.Array) -> jax.Array:
    """Scales each pixel's channels to a mean square of 1."""
    return (x * inverse_rms(x)).astype(x.dtype)


def inverse_rms(x: jax.Array) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(kernels.widened(x)).mean(axis=1, keepdims=True) + 1e-4)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def spread(x: jax.Array, columns: int, along_rows: bool) -> jax.Array:
    """Each pixel's channels, between those of its two neighbours."""
    return jnp.concatenate([_shifted(x, by, columns, along_rows) for by in (-1, 0, 1)], axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def collect(x: jax.Array, columns: int, along_rows: bool) -> jax.Array:
    """The transpose of `spread`."""
    before, own, after = jnp.split(x, 3, axis=1)
    return _shifted(before, 1, columns, along_rows) + own + _shifted(after, -1, columns, along_rows)


# Left to autodiff, each would take more passes over memory.
spread.defvjp(lambda *a: (spread(*a), None), lambda c, r, _, g: (collect(g, c, r),))
collect.defvjp(lambda *a: (collect(*a), None), lambda c, r, _, g: (spread(g, c, r),))


def _shifted(x: jax.Array, by: int, columns: int, along_rows: bool) -> jax.Array:
    """Zeros come in at the image's edge."""
    if not by:
        return x
    places = by if along_rows else by * columns
    moved = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), (places, -places, 0)])
    source = np.arange(x.shape[-1]) % columns - by
    return moved * ((source >= 0) & (source < columns)).astype(x.dtype) if along_rows else moved
