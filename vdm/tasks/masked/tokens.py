"""What is masked: the pixels' own levels, or the codes of a quantising autoencoder."""

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.data.columns import Lazy
from vdm.data.dataset import Split
from vdm.data.source import Source
from vdm.errors import UserError
from vdm.nets import codebook
from vdm.tasks.common.autoencoders import FrozenAutoencoder, require_multiple
from vdm.tasks.task import Batch, Tree, image_spec


class PixelTokens:
    """Tokens are [n, *shape], and each is below `choices`."""

    factor = 1

    def __init__(self, source: Source) -> None:
        self._source, self.shape, self.choices = source, source.image_shape, source.levels

    def spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"images": image_spec(self._source)}

    def blank(self) -> Tree:
        return {}

    def encoded(self, frozen: Tree, split: Split) -> dict[str, Lazy]:
        return {}

    def of_batch(self, frozen: Tree, batch: Batch) -> jax.Array:
        return batch["tokens"] if "tokens" in batch else self.encode(frozen, batch["images"])

    def encode(self, frozen: Tree, images: jax.Array) -> jax.Array:
        return images.astype(jnp.int32)

    def decode(self, frozen: Tree, tokens: jax.Array) -> jax.Array:
        return tokens.astype(image_spec(self._source).dtype)


class CodebookTokens(PixelTokens):
    def __init__(self, config: ConfigDict, source: Source) -> None:
        self._source, self._coder = source, FrozenAutoencoder(config, source, self.encode)
        self.choices, self.factor = self._coder.codebook_size, self._coder.network.factor
        if not self.choices:
            raise UserError(
                f"model.autoencoder is {config.model.autoencoder}, which gives no tokens. Name one "
                "that was trained with a model.codebook_size, such as emoji_vq."
            )
        require_multiple(source.image_shape, self.factor, "data.image_size")
        height, width, _ = source.image_shape
        self.shape = (height // self.factor, width // self.factor, 1)

    def spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        is_cached = self._coder.is_cached
        return (
            {"tokens": jax.ShapeDtypeStruct(self.shape, np.int32)} if is_cached else super().spec()
        )

    def blank(self) -> Tree:
        book = codebook.blank(self.choices, self._coder.network.latent_channels)
        return {"autoencoder": {**self._coder.blank(), "stats": book}}

    def encoded(self, frozen: Tree, split: Split) -> dict[str, Lazy]:
        spec = self.spec().get("tokens")
        return {"tokens": self._coder.column(frozen, split, spec)} if spec is not None else {}

    def encode(self, frozen: Tree, images: jax.Array) -> jax.Array:
        latents = self._coder.moments(frozen, images)[..., : self._coder.network.latent_channels]
        return codebook.nearest(frozen["autoencoder"]["stats"], latents)[..., None]

    def decode(self, frozen: Tree, tokens: jax.Array) -> jax.Array:
        codes = jnp.asarray(frozen["autoencoder"]["stats"]["codes"])
        return self._coder.decode(frozen, codes[tokens[..., 0]])
