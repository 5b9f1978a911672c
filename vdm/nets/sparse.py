"""Where the voxels of several objects lie in one array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MOST_RESOLUTION = 512  # Three coordinates, shifted, fill a 30-bit code.
_BITS = 10


class Sparse(NamedTuple):
    """Values are [blocks, rows, …]. A block holds one object's voxels, and then padding."""

    coords: jax.Array  # [blocks, rows, 3]
    is_real: jax.Array  # [blocks, rows]
    owners: jax.Array  # [blocks]
    firsts: jax.Array  # [objects]: the first block of each

    @classmethod
    def of(
        cls, coords: jax.Array, sizes: jax.Array, rows: int, starts: jax.Array | None = None
    ) -> "Sparse":
        """Returns the layout of `coords`, which are [objects, any, 3].

        Laid end to end, they have the objects at `starts`. Without those, each object has its own
        entry.
        """
        objects, each, _ = coords.shape
        firsts = (jnp.arange(objects) * each if starts is None else starts) // rows
        blocks = jnp.arange(objects * each // rows)
        owners = jnp.searchsorted(firsts, blocks, side="right", method="compare_all") - 1
        number = (blocks - firsts[owners])[:, None] * rows + jnp.arange(rows)
        layout = cls(coords, number < sizes[owners, None], owners, firsts)
        return layout._replace(coords=layout.in_blocks(coords.astype(jnp.int32)))

    def in_blocks(self, values: jax.Array) -> jax.Array:
        """Lays [objects, any, channels] out in blocks. Whatever the padding held becomes 0."""
        return jnp.where(self.is_real[..., None], values.reshape(*self.is_real.shape, -1), 0)

    def sums(self, values: jax.Array) -> jax.Array:
        """Returns each object's sum over its real voxels, as [objects, channels]."""
        by_block = self.in_blocks(values).sum(axis=1, dtype=jnp.float32)
        return jax.ops.segment_sum(by_block, self.owners, len(self.firsts), indices_are_sorted=True)

    def means(self, values: jax.Array) -> jax.Array:
        return (self.sums(values) / self.sums(self.is_real)).astype(values.dtype)

    def noise(self, keys: jax.Array, channels: int) -> jax.Array:
        """Returns normal noise that depends on an object's key and a voxel's coordinates alone."""

        def draw(key: jax.Array, code: jax.Array) -> jax.Array:
            return jax.random.normal(jax.random.fold_in(key, code), (channels,))

        return jax.vmap(jax.vmap(draw, (None, 0)))(keys[self.owners], _z_curve(self.coords))

    def along_curve(self, turn: int, shift: int) -> jax.Array:
        """Returns an order of all rows, in which each object's voxels follow a Z-order curve whose
        axes are turned and whose origin is shifted. Objects and padding stay where they are."""
        codes = _z_curve(jnp.roll(self.coords, turn, axis=-1) + shift)
        codes = jnp.where(self.is_real, codes, 2 ** (3 * _BITS))
        return jnp.lexsort((codes.ravel(), self.owners.repeat(self.is_real.shape[1])))


def _z_curve(coords: jax.Array) -> jax.Array:
    """Returns the three coordinates' bits in turns (Morton 1966)."""
    bits = jnp.arange(_BITS)
    spread = (coords[..., None] >> bits & 1) << 3 * bits + jnp.arange(3)[:, None]
    return spread.sum(axis=(-2, -1))
