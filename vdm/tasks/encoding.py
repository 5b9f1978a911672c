"""What a frozen autoencoder makes of the data: once into a cache, or else in each step."""

import functools
from collections.abc import Callable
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
from vdm.tasks.task import Tree, digest

_IMAGES_AT_ONCE = 8


class FrozenAutoencoder:
    """`encode` is the caller's function from the frozen variables and images to what is cached."""

    def __init__(
        self, config: ConfigDict, source: Source, encode: Callable[[Tree, jax.Array], jax.Array]
    ) -> None:
        self._config, self._source, self._encode = config, source, jax.jit(encode)
        args = config.model.autoencoder_args
        self.network = autoencoder.build_network(args, source.image_shape[-1])
        self.codebook_size: int = args.get("codebook_size", 0)

    @property
    def is_cached(self) -> bool:
        source = self._source
        return self._config.model.cache_latents and not (source.augments or source.is_streamed)

    def blank(self) -> Tree:
        image = jnp.zeros((1, *self._source.image_shape))
        shapes = jax.eval_shape(self.network.init, jax.random.key(0), image)["params"]
        return {"network": jax.tree.map(jnp.zeros_like, shapes)}

    def moments(self, frozen: Tree, images: jax.Array) -> jax.Array:
        return self._apply(frozen, pixels.to_values(images, self._source), "encode")

    def decode(self, frozen: Tree, latents: jax.Array) -> jax.Array:
        return pixels.to_levels(self._apply(frozen, latents, "decode"), self._source)

    def on_host(self, frozen: Tree, images: Lazy, rows: np.ndarray) -> np.ndarray:
        own = jax.device_put({"autoencoder": frozen["autoencoder"]})
        batches = np.resize(rows, (-(-len(rows) // _IMAGES_AT_ONCE), _IMAGES_AT_ONCE))
        return np.concatenate([self._encode(own, images[some]) for some in batches])[: len(rows)]

    def column(self, frozen: Tree, split: Split, spec: jax.ShapeDtypeStruct) -> Lazy:
        own = {"autoencoder": frozen["autoencoder"]}
        made_by = (digest(own), repr(self.network), self._source.levels)
        compute = functools.partial(self.on_host, jax.device_put(own), split.column("images"))
        return derived.cached(self._config.data, split, "images", spec, made_by, compute)

    def _apply(self, frozen: Tree, x: jax.Array, method: str) -> Any:
        return self.network.apply({"params": frozen["autoencoder"]["network"]}, x, method=method)
