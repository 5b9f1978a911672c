"""A KL autoencoder (Kingma and Welling 2014; Rombach et al. 2022), for latent diffusion."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from vdm.config.keys import Key
from vdm.data import pictures
from vdm.data.dataset import Split
from vdm.data.source import Source
from vdm.diffusion import noise
from vdm.diffusion.objectives import ERRORS
from vdm.errors import UserError
from vdm.nets.autoencoder import Autoencoder
from vdm.tasks import pixels
from vdm.tasks.brief import Brief
from vdm.tasks.task import Average, Batch, Context, Loss, Task, Variables

ARCHITECTURE = {
    "latent_channels": Key(4, "Channels of the latent.", at_least=1),
    "width": Key(128, "Channels of the first level.", at_least=1),
    "multipliers": Key(
        (1, 2, 4, 4), "Each level's width, over that. Each halves the size.", items=int, at_least=1
    ),
    "depth": Key(2, "Blocks at each level of the encoder. The decoder has one more.", at_least=0),
    "patch_size": Key(1, "The first level works on squares of this size.", at_least=1),
    "groups": Key(0, "Groups of each norm. 0 is up to 32, of four channels or more.", at_least=0),
    "middle_attention": Key(True, "Attention at the lowest resolution."),
}
_IMAGE_AXES = (1, 2, 3)


def build_network(model: Mapping[str, Any], channels: int, **settings: Any) -> Autoencoder:
    fields = {name: model.get(name, key.default) for name, key in ARCHITECTURE.items()}
    if not fields["multipliers"]:
        raise UserError("The autoencoder's multipliers must have an entry for each level.")
    if fields["groups"] and fields["width"] % fields["groups"]:
        raise UserError(
            f"The autoencoder's width must be a multiple of its {fields['groups']} groups."
        )
    return Autoencoder(channels, **fields, **settings)


def require_multiple(shape: tuple[int, ...], multiple: int, keys: str) -> None:
    if shape[0] % multiple or shape[1] % multiple:
        raise UserError(
            f"The images are {shape[0]}×{shape[1]}, but the model divides their size by "
            f"{multiple}. Set {keys} to a multiple of that, such as "
            f"{max(shape[:2]) + -max(shape[:2]) % multiple}."
        )


def draw(moments: jax.Array, keys: jax.Array) -> jax.Array:
    mean, deviation = jnp.split(moments, 2, axis=-1)
    return mean + deviation * noise.normal(keys, mean.shape[1:])


def divergence(moments: jax.Array) -> jax.Array:
    """Each example's mean KL of a latent value from the standard normal."""
    mean, deviation = jnp.split(moments, 2, axis=-1)
    each = (mean**2 + deviation**2 - 1) / 2 - jnp.log(deviation)
    return each.reshape(len(each), -1).mean(axis=1)


class AutoencoderTask(Task):
    """Its samples are reconstructions."""

    keys = {f"model.{name}": key for name, key in ARCHITECTURE.items()} | {
        "model.error": Key("l1", "Of the reconstruction.", choices=("squared", "l1")),
        "model.kl_weight": Key(
            1e-3, "The weight of the mean KL per latent value, beside the mean error.", at_least=0
        ),
        "sample.image": Key(
            "", "A picture or a folder to reconstruct.", changes_weights=False, is_path=True
        ),
    }

    def __init__(self, config: ConfigDict, source: Source) -> None:
        super().__init__(config, source)
        self._network = build_network(config.model, source.image_shape[-1])
        require_multiple(source.image_shape, self._network.factor, "data.image_size")

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {"images": pixels.spec(self.source)}

    def init(self, key: jax.Array) -> Variables:
        blank = jnp.zeros((1, *self.source.image_shape))
        return Variables({"network": self._network.init(key, blank)["params"]})

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        model, x = self.config.model, pixels.to_values(batch["images"], self.source)
        network = self._network.clone(remat=context.remat, dtype=context.dtype)
        own = {"params": variables.params["network"]}
        moments: Any = network.apply(own, x, method="encode")
        rebuilt: Any = network.apply(own, draw(moments, context.keys), method="decode")
        difference = rebuilt - x
        error = ERRORS[model.error](difference, 0).mean(_IMAGE_AXES)
        kl = divergence(moments)
        terms = {"error": error, "kl": kl, "squared_error": jnp.mean(difference**2, _IMAGE_AXES)}
        metrics = {name: Average(term) for name, term in terms.items()}
        return Loss(error + model.kl_weight * kl, metrics=metrics)

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **wishes: Any
    ) -> Brief:
        given = wishes.get("image", self.config.sample.image or None)
        if given is not None:
            found = pictures.read(
                given, self.source.image_shape, self.source.levels, "sample.image"
            )
            return Brief({"image": found.images}, {"image": found.names})
        if examples is None:
            raise UserError("An autoencoder only reconstructs. Name the pictures with --input.")
        return Brief({"image": examples.column("images")})

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        x = pixels.to_values(asked["image"], self.source)
        rebuilt: Any = self._network.apply({"params": variables.params["network"]}, x)
        return pixels.to_levels(rebuilt, self.source)
