"""Layers that several networks share. Parameters are float32, and each computes in its input's
type."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets import kernels

ZEROS = nn.initializers.zeros
_LECUN = nn.initializers.lecun_normal()


class Conv(nn.Module):
    """A convolution that is three wide along each of one to three axes, and pads with zeros."""

    features: int
    kernel_init: Any = _LECUN

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (*[3] * (x.ndim - 2), x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", ZEROS, (self.features,))
        return kernels.convolve(x, kernel.astype(x.dtype)) + bias.astype(x.dtype)


class GroupNorm(nn.Module):
    groups: int
    swish: bool
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", ZEROS, x.shape[-1:])
        kernel = kernels.norm_and_swish if self.swish else kernels.normalise
        as_image = x.reshape(len(x), -1, *x.shape[-2:])
        return kernel(as_image, scale, bias, self.groups, self.epsilon).reshape(x.shape)


def everywhere(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Returns [n, channels] in a shape that adds it to every place of x."""
    return jnp.expand_dims(vector, tuple(range(1, x.ndim - 1)))


def dense(name: str, features: int, x: jax.Array, kernel_init: Any = _LECUN) -> jax.Array:
    """Returns a layer of the module that is being called."""
    return nn.Dense(features, dtype=x.dtype, kernel_init=kernel_init, name=name)(x)


def dropout(x: jax.Array, keys: jax.Array | None, rate: float) -> jax.Array:
    """Applies dropout. `keys` has one key for each example, and is None outside training."""
    return kernels.drop(x, keys, rate) if keys is not None and rate else x


def keys_for(keys: jax.Array | None, block: int) -> jax.Array | None:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, block)


def modulated(name: str, x: jax.Array, vector: jax.Array | None) -> tuple[jax.Array, Any]:
    """Returns the normalised x, and a gate for the branch's output."""
    if vector is None:
        return nn.LayerNorm(dtype=x.dtype, name=f"{name}_norm")(x), 1
    h = nn.LayerNorm(dtype=x.dtype, use_bias=False, use_scale=False)(x)
    all_three = dense(f"{name}_modulation", 3 * x.shape[-1], nn.swish(vector), ZEROS)
    shift, scale, gate = jnp.split(all_three[:, None], 3, axis=-1)
    return h * (1 + scale) + shift, 1 + gate
