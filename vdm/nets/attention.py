"""Attention with several heads, exact or by FAVOR+."""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vdm.nets import kernels
from vdm.nets.layers import ZEROS, dense


class Tokens(NamedTuple):
    values: jax.Array  # [n, places, width]
    is_real: jax.Array | None = None  # [n, places], and False for padding


class Attention(nn.Module):
    """Attention from [n, places, width] to `others`. Its output starts at zero.

    Attributes:
      head_width: Channels of a head. With 0, or in a narrower layer, there is one head.
      favor_features: Random features of FAVOR+. With 0 the attention is exact.
    """

    head_width: int
    favor_features: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, others: Tokens) -> jax.Array:
        width = x.shape[-1]
        heads = width // min(self.head_width or width, width)
        q, k, v = (
            dense(name, width, source).reshape(*source.shape[:2], heads, -1)
            for name, source in (("q", x), ("k", others.values), ("v", others.values))
        )
        if self.favor_features:
            attended = favor(q, k, v, others.is_real, self.favor_features)
        else:
            attended = kernels.attend_heads(q, k, v, others.is_real)
        return dense("out", width, attended.reshape(x.shape), ZEROS)


def favor(
    q: jax.Array, k: jax.Array, v: jax.Array, is_real: jax.Array | None, features: int
) -> jax.Array:
    """Attention in linear time (Choromanski et al. 2021), on [n, places, heads, width].

    exp(q·k) is the mean over normal ω of exp(ω·q − ‖q‖²/2)·exp(ω·k − ‖k‖²/2).
    """
    width = q.shape[-1]
    q, k = (kernels.widened(x) / width**0.25 for x in (q, k))
    directions = _orthogonal_normals(features, width).T.astype(q.dtype)
    of_keys = k @ directions - jnp.sum(k * k, axis=-1, keepdims=True) / 2
    if is_real is not None:
        of_keys = jnp.where(is_real[:, :, None, None], of_keys, -jnp.inf)
    # As two softmaxes, so that no sum overflows or vanishes. A query's own factor cancels.
    totals = jax.nn.logsumexp(of_keys, axis=1, keepdims=True)
    means = jnp.einsum("nkhf,nkhc->nhfc", jnp.exp(of_keys - totals), v)
    shares = jax.nn.softmax(q @ directions + totals)
    return jnp.einsum("nqhf,nhfc->nqhc", shares, means).astype(v.dtype)


@functools.cache
def _orthogonal_normals(count: int, width: int) -> np.ndarray:
    """Returns FAVOR's random directions.

    Trained weights depend on these. NumPy promises never to change RandomState's stream.
    """
    random = np.random.RandomState(0)
    bases, triangles = np.linalg.qr(random.normal(size=(math.ceil(count / width), width, width)))
    bases *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]
    lengths = np.sqrt(random.chisquare(width, (count, 1)))
    return bases.mT.reshape(-1, width)[:count] * lengths
