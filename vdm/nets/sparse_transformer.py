"""A diffusion transformer over voxels, after TRELLIS (Xiang et al. 2024)."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets import kernels
from vdm.nets.attention import Tokens
from vdm.nets.conditioning import Condition, Conditioning
from vdm.nets.layers import ZEROS, dense, modulated
from vdm.nets.sparse import Sparse

_TIME_FEATURES = 128
# The turn and the shift of each curve. Windows that follow them in turn overlap.
_CURVES = ((0, 0), (1, 3), (2, 6))

Order = tuple[jax.Array, jax.Array]  # of rows, and its inverse


class SparseTransformer(nn.Module):
    """A transformer over the occupied voxels of packed objects.

    No object sees another, and none depends on the order of its voxels.

    Attributes:
      reach: The most blocks that an object has.
      is_windowed: A voxel attends to one block of its neighbours along a curve (Wu et al. 2024),
        and is told its object's mean. Else it attends to its whole object.
    """

    width: int
    depth: int
    head_width: int
    resolution: int
    reach: int
    is_windowed: bool
    classes: int = 0
    remat: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, z: jax.Array, sparse: Sparse, time: jax.Array, condition: Condition
    ) -> jax.Array:
        """z is [blocks, rows, channels]. The time and the condition are each object's."""
        embed = Conditioning(
            self.width, _TIME_FEATURES, self.classes, self.dtype, name="conditioning"
        )
        vector, tokens = embed(time, condition)
        vector, z = vector[sparse.owners], sparse.in_blocks(z)
        inputs = jnp.concatenate([z, self._places(sparse.coords)], axis=-1)
        x = dense("voxels", self.width, inputs.astype(self.dtype))

        curves = _CURVES[: self.depth] if self.is_windowed else ()
        orders = [_with_inverse(sparse.along_curve(*curve)) for curve in curves]
        block = nn.remat(_Block) if self.remat else _Block
        for i in range(self.depth):
            order = orders[i % len(orders)] if orders else None
            x = block(self.head_width, self.reach, name=f"block_{i}")(
                x, sparse, order, vector, tokens
            )
        h, gate = modulated("last", x, vector)
        # Most of a velocity is a multiple of z, which then needn't pass through the blocks.
        share = dense("skip", z.shape[-1], nn.swish(vector), ZEROS)[:, None]
        return dense("out", z.shape[-1], gate * h, ZEROS).astype(z.dtype) + share * z

    @nn.nowrap
    def _places(self, coords: jax.Array) -> jax.Array:
        frequencies = math.pi * 2.0 ** jnp.arange(max(self.resolution - 1, 1).bit_length())
        angles = ((coords + 0.5) / self.resolution)[..., None] * frequencies
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1).reshape(
            *coords.shape[:2], -1
        )


class _Block(nn.Module):
    head_width: int
    reach: int

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        sparse: Sparse,
        order: Order | None,
        vector: jax.Array,
        tokens: Tokens | None,
    ) -> jax.Array:
        h, gate = modulated("own", x, vector)
        x += gate * self._among_voxels(h, sparse, order)
        if tokens is not None and tokens.is_real is not None:
            q = self._heads("cross_q", modulated("cross", x, None)[0])
            k, v = (self._heads(f"cross_{name}", tokens.values)[sparse.owners] for name in "kv")
            h = kernels.attend_heads(q, k, v, tokens.is_real[sparse.owners])
            x += dense("cross_out", x.shape[-1], h.reshape(x.shape), ZEROS)
        h, gate = modulated("mlp", x, vector)
        h = nn.gelu(dense("mlp_in", 4 * x.shape[-1], h))
        return x + gate * dense("mlp_out", x.shape[-1], h, ZEROS)

    def _among_voxels(self, h: jax.Array, sparse: Sparse, order: Order | None) -> jax.Array:
        width = h.shape[-1]
        if order is None:
            q, k, v = (self._heads(name, h) for name in "qkv")
            attended = _within_objects(q, k, v, sparse, min(self.reach, len(h)))
            return dense("out", width, attended.reshape(h.shape), ZEROS)
        whole = dense("whole", width, sparse.means(h), ZEROS)[sparse.owners, None]
        h = _reordered(h, *order)
        q, k, v = (self._heads(name, h) for name in "qkv")
        attended = kernels.attend_heads(q, k, v, sparse.is_real)
        return whole + dense(
            "out", width, _reordered(attended.reshape(h.shape), *order[::-1]), ZEROS
        )

    def _heads(self, name: str, x: jax.Array) -> jax.Array:
        """Queries and keys are normalised, so that the logits can't grow (Henry et al. 2020)."""
        width = x.shape[-1]
        heads = dense(name, width, x).reshape(*x.shape[:2], -1, self.head_width or width)
        return heads if name[-1] == "v" else nn.RMSNorm(dtype=x.dtype, name=f"{name}_norm")(heads)


def _within_objects(
    q: jax.Array, k: jax.Array, v: jax.Array, sparse: Sparse, reach: int
) -> jax.Array:
    """Each block looks at the `reach` blocks from its object's first, and never at a whole pack."""
    if reach == 1:
        return kernels.attend_heads(q, k, v, sparse.is_real)
    owners = jnp.where(sparse.is_real, sparse.owners[:, None], -1)

    @jax.checkpoint
    def one(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, owner = block

        def near(x: jax.Array) -> jax.Array:
            blocks = jax.lax.dynamic_slice_in_dim(x, sparse.firsts[owner], reach)
            return blocks.reshape(1, -1, *x.shape[2:])

        return kernels.attend_heads(queries[None], near(k), near(v), near(owners) == owner)[0]

    return jax.lax.map(one, (q, sparse.owners))


def _with_inverse(order: jax.Array) -> Order:
    return order, jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)


def _gathered(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])[order].reshape(x.shape)


# Left to autodiff it would be a scatter, which is slower than the inverse's gather.
_reordered = kernels.with_backward(
    _gathered,
    lambda x, *order: (_gathered(x, *order), order),
    lambda order, cotangent: (_gathered(cotangent, *order[::-1]), None, None),
)
