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

_SLOWEST_TURN = 1e-3  # in radians from one place to the next


class Tokens(NamedTuple):
    values: jax.Array  # [n, places, width]
    # It is [n, places], and False for padding. Or it is [n, queries, places], for what each sees.
    is_real: jax.Array | None = None
    angles: jax.Array | None = None  # Those of `rotary_angles`, for rotary positions.


class Attention(nn.Module):
    """Attention from [n, places, width] to `others`. Its output starts at zero.

    Attributes:
      head_width: Channels of a head. With 0, or in a narrower layer, there is one head.
      favor_features: Random features of FAVOR+. With 0 the attention is exact.
      qk_norm: Queries and keys are normalised, which keeps the scores from growing without limit
        (Dehghani et al. 2023).
    """

    head_width: int
    favor_features: int = 0
    qk_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, others: Tokens, angles: jax.Array | None = None) -> jax.Array:
        """`angles` are those of x. They count only if the others have some too."""
        width = x.shape[-1]
        heads = width // min(self.head_width or width, width)
        q, k, v = (
            dense(name, width, source).reshape(*source.shape[:2], heads, -1)
            for name, source in (("q", x), ("k", others.values), ("v", others.values))
        )
        if self.qk_norm:
            q, k = (nn.RMSNorm(dtype=x.dtype, name=f"{n}_norm")(y) for n, y in (("q", q), ("k", k)))
        if angles is not None and others.angles is not None:
            q, k = _turned(q, angles), _turned(k, others.angles)
        if self.favor_features:
            attended = favor(q, k, v, others.is_real, self.favor_features)
        else:
            attended = kernels.attend_heads(q, k, v, others.is_real)
        return dense("out", width, attended.reshape(x.shape), ZEROS)


def rotary_angles(places: jax.Array, width: int, head_width: int) -> jax.Array:
    """Returns the angle of each pair of a head's channels, for [places, axes] (Su et al. 2021).

    The axes share the pairs equally, and those that are left over don't turn.
    """
    pairs = min(head_width or width, width) // 2
    rates = _SLOWEST_TURN ** jnp.linspace(0, 1, pairs // places.shape[1], endpoint=False)
    angles = (places[..., None] * rates).reshape(len(places), -1)
    return jnp.pad(angles, ((0, 0), (0, pairs - angles.shape[1])))


def _turned(x: jax.Array, angles: jax.Array) -> jax.Array:
    cos, sin = (f(angles)[:, None].astype(x.dtype) for f in (jnp.cos, jnp.sin))
    first, second, odd = jnp.split(x, [angles.shape[1], 2 * angles.shape[1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos, odd], axis=-1)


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
