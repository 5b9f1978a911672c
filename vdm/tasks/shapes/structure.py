"""The first stage: which voxels are occupied. Its tokens are the cells of a dense, coarse grid."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vdm.config.keys import Key
from vdm.diffusion import noise
from vdm.nets.features import from_patches, to_patches
from vdm.nets.sparse import Sparse
from vdm.nets.voxel_autoencoder import VoxelAutoencoder
from vdm.runtime import devices
from vdm.tasks.common.autoencoders import blank_weights, draw
from vdm.tasks.shapes import autoencoder, base, flow, standardising
from vdm.tasks.task import Batch, Context, Loss, Tree, Variables

_PART = "voxel_autoencoder"


class StructureTask(flow.FlowTask):
    keys = flow.KEYS | {
        "model.patch_size": Key(
            4, "The side of a token, in voxels. An autoencoder's own takes its place.", at_least=1
        ),
        "model.voxel_autoencoder": Key(
            "",
            "To work in its latents: a checkpoint, or the name of a recipe.",
            is_checkpoint=True,
            changes_loss=True,
        ),
        "model.voxel_autoencoder_args": Key(
            {}, "Its architecture. Empty reads it.", is_filled=True
        ),
    }
    frozen_parts = (_PART,)
    _shown = ("coords", "sizes")

    @functools.cached_property
    def _autoencoder(self) -> VoxelAutoencoder | None:
        model = self.config.model
        return autoencoder.build(model.voxel_autoencoder_args) if model[_PART] else None

    def _layout(self) -> flow.VoxelLayout:
        coder = self._autoencoder
        patch = coder.patch_size if coder else self.config.model.patch_size
        base.require_divides(patch, self.grid.resolution)
        side = self.grid.resolution // patch
        return flow.VoxelLayout(
            side, coder.latent_channels if coder else patch**3, side**3, side**3
        )

    def raw_example_spec(self) -> dict[str, Any]:
        return {**autoencoder.spec(self.grid.resolution), **self.conditions.raw_spec()}

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return autoencoder.spec(self.grid.resolution) | self.conditions.spec()

    def init(self, key: jax.Array) -> Variables:
        if self._autoencoder is None:
            return super().init(key)
        frozen = {_PART: blank_weights(self._autoencoder, (self.grid.resolution,) * 3)}
        return super().init(key).replace(frozen=frozen)

    def prepare(self, variables: Variables, train: Any) -> Variables:
        """Occupancy itself stays at ±1, and only latents are standardised."""
        stats, tokens = variables.stats, devices.on_one(self._tokens)

        def latents(batch: Any) -> np.ndarray:
            keys = jax.random.split(jax.random.key(0), len(batch["occupancy"]))
            found = tokens(variables.frozen, batch["occupancy"], keys)
            return np.asarray(found).reshape(-1, self.layout.channels)

        if self._autoencoder:
            stats = stats | standardising.fitted(train, latents)
        return variables.replace(stats=stats | self.conditions.fitted_stats(train))

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        keys = noise.fold_in(context.keys, flow.FIRST_FREE_USE)
        x = self._tokens(variables.frozen, batch["occupancy"], keys)
        sparse = Sparse.of(*self._every_cell(len(x)), self.layout.rows)
        return self._flow_loss(variables, sparse, x, batch, context)

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> Any:
        return self.most_likely(self.scores(variables, keys, steps, asked))

    def scores(self, variables: Variables, keys: jax.Array, steps: int, asked: Batch) -> jax.Array:
        """Returns scores of shape [n, x, y, z], which are above 0 where a cell is occupied."""
        x = self._drawn(variables, *self._every_cell(len(keys)), keys, steps, asked)
        x = x.reshape(len(x), *[self.layout.resolution] * 3, -1)
        if self._autoencoder:
            return self._code(variables.frozen, x, "decode")
        return from_patches(x, self.config.model.patch_size)[..., 0]

    def _tokens(self, frozen: Tree, occupancy: jax.Array, keys: jax.Array) -> jax.Array:
        if self._autoencoder:
            return draw(self._code(frozen, occupancy, "encode"), keys)
        return to_patches(2.0 * occupancy[..., None] - 1, self.config.model.patch_size)

    def _code(self, frozen: Tree, x: jax.Array, method: str) -> Any:
        assert self._autoencoder is not None
        return self._autoencoder.apply({"params": frozen[_PART]["network"]}, x, method=method)

    def _every_cell(self, count: int) -> tuple[jax.Array, jax.Array]:
        coords = jnp.indices([self.layout.resolution] * 3).reshape(3, -1).T
        return jnp.broadcast_to(coords, (count, *coords.shape)), jnp.full(count, len(coords))
