"""Between a grid's occupancy and a coarser grid of latents."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vdm.nets.features import from_patches, to_patches
from vdm.nets.layers import ZEROS, dense


class VoxelAutoencoder(nn.Module):
    """An autoencoder of occupancy grids.

    Each cube of `patch_size` voxels has one latent. Grids are [n, x, y, z].
    """

    latent_channels: int
    width: int
    depth: int
    patch_size: int
    remat: bool = False
    dtype: Any = jnp.float32

    def setup(self) -> None:
        half = nn.remat(_Half) if self.remat else _Half
        self.encoder = half(self.width, self.depth, 2 * self.latent_channels)
        self.decoder = half(self.width, self.depth, self.patch_size**3)

    def encode(self, occupancy: jax.Array) -> jax.Array:
        """Returns the latents' means, and then their deviations."""
        output = self.encoder(to_patches(occupancy[..., None].astype(self.dtype), self.patch_size))
        mean, log_variance = jnp.split(output.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([mean, jnp.exp(jnp.clip(log_variance - 4, -30, 20) / 2)], axis=-1)

    def decode(self, latents: jax.Array) -> jax.Array:
        """Returns the logit of each voxel's being occupied."""
        logits = self.decoder(latents.astype(self.dtype)).astype(jnp.float32)
        return from_patches(logits, self.patch_size)[..., 0]


class _Half(nn.Module):
    width: int
    depth: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = dense("in", self.width, x)
        for i in range(self.depth):
            h = nn.LayerNorm(dtype=x.dtype, name=f"norm_{i}")(x)
            h = nn.Conv(self.width, (3, 3, 3), dtype=x.dtype, name=f"conv_{i}")(h)
            h = nn.gelu(dense(f"mlp_in_{i}", 4 * self.width, nn.gelu(h)))
            x += dense(f"mlp_out_{i}", self.width, h, ZEROS)
        return dense("out", self.outputs, nn.LayerNorm(dtype=x.dtype, name="norm")(x))
