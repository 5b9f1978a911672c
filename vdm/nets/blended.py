"""The layers of the gated networks, whose weights are made for each image.

An image has a thousand pixels but one γ, so what is computed once per image is almost free. Each
layer therefore blends several kernels by γ and by the conditioning, as in CondConv (Yang et al.
2019), and rescales the blend's inputs. Activations are [n, channels, pixels].
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

_ZEROS = nn.initializers.zeros


class Setting(NamedTuple):
    """What an image's layers are made from."""

    code: jax.Array  # [n, code_size + 1], ending in 1
    blend: jax.Array  # [n, kernels]


class BlendedLayer(nn.Module):
    """A product with each pixel's channels. Unless bare, it has a bias and input gains."""

    features: int
    taps: int = 1
    starts_at_zero: bool = False
    is_bare: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, setting: Setting) -> jax.Array:
        code, blend = setting
        inputs = x.shape[1]
        init = _ZEROS if self.starts_at_zero else first_kernel_alone
        choices = self.param("kernels", init, (blend.shape[1], self.features, inputs))
        kernel = jnp.tensordot(blend, choices, axes=1)
        if self.is_bare:
            return kernel.astype(x.dtype) @ x
        gains = code @ self.param("gains", _ZEROS, (code.shape[1], inputs // self.taps))
        shifts = code @ self.param("shifts", _ZEROS, (code.shape[1], self.features))
        kernel *= 1 + jnp.tile(gains[:, None], self.taps)
        return kernel.astype(x.dtype) @ x + shifts[..., None].astype(x.dtype)


def first_kernel_alone(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape).at[0].set(jax.random.normal(key, shape[1:]) / shape[2] ** 0.5)


def shifted(x: jax.Array, by: int, columns: int, along_rows: bool) -> jax.Array:
    """Zeros come in at the image's edge."""
    if not by:
        return x
    places = by if along_rows else by * columns
    moved = jax.lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(places, -places, 0)]
    )
    source = np.arange(x.shape[-1]) % columns - by
    return moved * ((source >= 0) & (source < columns)).astype(x.dtype) if along_rows else moved
