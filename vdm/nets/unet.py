"""The U-Net of Kingma et al. (2021), with google-research/vdm's parameter names.

It never changes resolution, so it takes images of any height and width.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

_ZEROS = nn.initializers.zeros


class UNet(nn.Module):
    """Predicts the noise in z.

    Attributes:
      width: Channels of every block.
      depth: Blocks on the way down; the way up has one more.
      gamma_min, gamma_max: The range of γ that the time embedding is scaled to.
      fourier_frequencies: Cycles per unit of z of the sines and cosines appended to the input.
      attention_everywhere: Attention after every block, not only in the middle.
      remat: Recompute each block in the backward pass.
      dtype: The type of the layers' products and activations. z's features, the norms'
        statistics, the softmax and the final sum with z are computed in float32.
    """

    width: int
    depth: int
    gamma_min: float
    gamma_max: float
    dropout: float = 0.0
    fourier_frequencies: tuple[float, ...] = ()
    attention_everywhere: bool = False
    remat: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, z: jax.Array, gamma: jax.Array, conditioning: jax.Array, training: bool
    ) -> jax.Array:
        """z is [n, height, width, channels]; γ and the conditioning are [n]."""
        dense, conv = _layers(self.dtype)
        time = 1000 * (gamma - self.gamma_min) / (self.gamma_max - self.gamma_min)
        cond = jnp.concatenate([time_embedding(time, self.width), conditioning[:, None]], axis=-1)
        cond = nn.swish(dense(4 * self.width, name="dense0")(cond))
        cond = nn.swish(dense(4 * self.width, name="dense1")(cond))

        block_class = nn.remat(ResidualBlock) if self.remat else ResidualBlock
        attention_class = nn.remat(Attention) if self.remat else Attention

        def stage(h: jax.Array, path: str, number: int, attend: bool) -> jax.Array:
            dropout = self.dropout if training else 0.0
            h = block_class(self.width, dropout, name=f"{path}.block_{number}")(h, cond)
            return attention_class(name=f"{path}.attn_{number}")(h) if attend else h

        inputs = with_fourier_features(z, self.fourier_frequencies)
        skips = [conv(self.width, name="conv_in")(inputs)]
        for i in range(self.depth):
            skips.append(stage(skips[-1], "down", i, self.attention_everywhere))
        h = stage(skips[-1], "mid", 1, attend=True)
        h = stage(h, "mid", 2, attend=False)
        for i, skip in enumerate(reversed(skips)):
            h = stage(jnp.concatenate([h, skip], axis=-1), "up", i, self.attention_everywhere)

        h = nn.swish(_group_norm(h))
        return z + conv(z.shape[-1], kernel_init=_ZEROS, name="conv_out")(h)


class ResidualBlock(nn.Module):
    width: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, cond: jax.Array) -> jax.Array:
        dense, conv = _layers(x.dtype)
        h = conv(self.width, name="conv1")(nn.swish(_group_norm(x)))
        shift = dense(self.width, use_bias=False, kernel_init=_ZEROS, name="cond_proj")(cond)
        h = nn.swish(_group_norm(h + shift[:, None, None]))
        h = nn.Dropout(self.dropout, deterministic=False)(h)
        h = conv(self.width, kernel_init=_ZEROS, name="conv2")(h)
        if x.shape[-1] != self.width:
            x = dense(self.width, name="nin_shortcut")(x)
        return x + h


class Attention(nn.Module):
    """One head over all pixels."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        count, _, _, width = x.shape
        dense, _ = _layers(x.dtype)
        pixels = _group_norm(x).reshape(count, -1, width)
        q, k, v = (dense(width, name=name)(pixels) for name in "qkv")
        q = q / math.sqrt(width)
        weights = jax.nn.softmax(jnp.einsum("nqc,nkc->nqk", q, k, preferred_element_type="float32"))
        h = dense(width, kernel_init=_ZEROS, name="proj_out")(weights.astype(v.dtype) @ v)
        return x + h.reshape(x.shape)


def time_embedding(time: jax.Array, size: int) -> jax.Array:
    """Sines, then cosines, of `time` at frequencies that fall from 1 to 1/10,000."""
    angles = time[:, None] * 10_000.0 ** -jnp.linspace(0, 1, size // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def with_fourier_features(z: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Appends fast sines and cosines of each value, which let the network see its last bits."""
    angles = z[..., None] * (2 * math.pi * jnp.array(frequencies))
    angles = angles.reshape(*z.shape[:-1], z.shape[-1] * len(frequencies))
    return jnp.concatenate([z, jnp.sin(angles), jnp.cos(angles)], axis=-1)


def norm_groups(channels: int) -> int:
    """32 groups wherever the original could run; else the most that hold two channels or more."""
    if channels % 32 == 0:
        return 32
    return max(n for n in range(1, min(32, channels // 2) + 1) if channels % n == 0)


def _group_norm(x: jax.Array) -> jax.Array:
    return nn.GroupNorm(norm_groups(x.shape[-1]), epsilon=1e-6, dtype=x.dtype)(x)


def _layers(dtype: Any) -> tuple[Any, Any]:
    """A dense layer and a 3×3 convolution that keep float32 parameters and compute in `dtype`."""
    conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=dtype)
    return functools.partial(nn.Dense, dtype=dtype), conv
