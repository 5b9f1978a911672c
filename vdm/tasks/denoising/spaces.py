"""What is noised: the pixels' values, or an autoencoder's standardised latents."""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.data import derived
from vdm.data.columns import Lazy
from vdm.data.dataset import Split
from vdm.data.source import Source
from vdm.tasks import autoencoder, pixels
from vdm.tasks.task import Batch, Tree, Variables

_IMAGES_FITTED, _IMAGES_AT_ONCE = 2048, 8


class Pixels:
    factor = 1
    deviation = 0.5

    def __init__(self, source: Source) -> None:
        self._source, self.channels = source, source.image_shape[-1]

    def shape(self, image_shape: tuple[int, ...]) -> tuple[int, int, int]:
        return image_shape[0] // self.factor, image_shape[1] // self.factor, self.channels

    def spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"images": pixels.spec(self._source)}

    def blank(self) -> Variables:
        return Variables({})

    def fitted_stats(self, variables: Variables, train: Split) -> Tree:
        return {}

    def encoded(self, variables: Variables, split: Split) -> dict[str, Lazy]:
        return {}

    def draw(self, variables: Variables, batch: Batch, keys: jax.Array) -> jax.Array:
        return self.encode(variables, batch["images"])

    def encode(self, variables: Variables, images: jax.Array) -> jax.Array:
        return pixels.to_values(images, self._source)

    def decode(self, variables: Variables, x: jax.Array) -> jax.Array:
        return pixels.to_levels(x, self._source)


class Latents(Pixels):
    """Each channel has mean 0 and deviation 1 over the training data."""

    deviation = 1.0

    def __init__(self, config: ConfigDict, source: Source) -> None:
        self._config, self._source = config, source
        self._network = autoencoder.build_network(
            config.model.autoencoder_args, source.image_shape[-1]
        )
        self.factor, self.channels = self._network.factor, self._network.latent_channels

    def spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        source = self._source
        if not self._config.model.cache_latents or source.augments or source.is_streamed:
            return super().spec()
        height, width, channels = self.shape(source.image_shape)
        return {"moments": jax.ShapeDtypeStruct((height, width, 2 * channels), np.float32)}

    def blank(self) -> Variables:
        image = jnp.zeros((1, *self._source.image_shape))
        shapes = jax.eval_shape(self._network.init, jax.random.key(0), image)["params"]
        frozen = {"autoencoder": {"network": jax.tree.map(jnp.zeros_like, shapes)}}
        stats = {"latent_mean": jnp.zeros(self.channels), "latent_scale": jnp.ones(self.channels)}
        return Variables({}, frozen, stats)

    def fitted_stats(self, variables: Variables, train: Split) -> Tree:
        """Of the drawn latents, on training examples that are evenly spaced."""
        count = min(len(train), _IMAGES_FITTED)
        rows = np.arange(count) * len(train) // count
        moments = self._host_moments(jax.device_put(variables.frozen), train.column("images"), rows)
        mean, deviation = np.split(moments.reshape(-1, 2 * self.channels), 2, axis=1)
        variance = mean.var(0, dtype=float) + np.mean(deviation**2, 0, dtype=float)
        stats = {"latent_mean": mean.mean(0, dtype=float), "latent_scale": np.sqrt(variance)}
        return jax.tree.map(np.float32, stats)

    def encoded(self, variables: Variables, split: Split) -> dict[str, Lazy]:
        if "moments" not in self.spec():
            return {}
        weights = hashlib.sha256()
        for array in jax.tree.leaves(variables.frozen):
            weights.update(np.asarray(array).tobytes())
        made_by = (weights.hexdigest(), repr(self._network), self._source.levels)
        frozen, images = jax.device_put(variables.frozen), split.column("images")
        compute = functools.partial(self._host_moments, frozen, images)
        data, spec = self._config.data, self.spec()["moments"]
        return {"moments": derived.cached(data, split, "images", spec, made_by, compute)}

    def draw(self, variables: Variables, batch: Batch, keys: jax.Array) -> jax.Array:
        is_cached = "moments" in batch
        moments = (
            batch["moments"] if is_cached else self._moments(variables.frozen, batch["images"])
        )
        return _standardised(autoencoder.draw(moments, keys), variables.stats)

    def encode(self, variables: Variables, images: jax.Array) -> jax.Array:
        mean = self._moments(variables.frozen, images)[..., : self.channels]
        return _standardised(mean, variables.stats)

    def decode(self, variables: Variables, x: jax.Array) -> jax.Array:
        latents = x * variables.stats["latent_scale"] + variables.stats["latent_mean"]
        return super().decode(variables, self._apply(variables.frozen, latents, "decode"))

    def _moments(self, frozen: Tree, images: jax.Array) -> jax.Array:
        return self._apply(frozen, pixels.to_values(images, self._source), "encode")

    def _host_moments(self, frozen: Tree, images: Lazy, rows: np.ndarray) -> np.ndarray:
        batches = np.resize(rows, (-(-len(rows) // _IMAGES_AT_ONCE), _IMAGES_AT_ONCE))
        found = [np.asarray(self._compiled_moments(frozen, images[some])) for some in batches]
        return np.concatenate(found)[: len(rows)]

    @functools.cached_property
    def _compiled_moments(self) -> Any:
        return jax.jit(self._moments)

    def _apply(self, frozen: Tree, x: jax.Array, method: str) -> Any:
        return self._network.apply({"params": frozen["autoencoder"]["network"]}, x, method=method)


def _standardised(latents: jax.Array, stats: Tree) -> jax.Array:
    return (latents - stats["latent_mean"]) / stats["latent_scale"]
