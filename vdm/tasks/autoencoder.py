"""An autoencoder (Rombach et al. 2022): with a KL term for latent diffusion, or with a codebook for
masked tokens."""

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
from vdm.nets import codebook
from vdm.nets.autoencoder import Autoencoder
from vdm.tasks import pixels
from vdm.tasks.brief import Brief
from vdm.tasks.task import Average, Batch, Context, Loss, Task, Tree, Variables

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
        "model.error": Key(
            "l1", "Of the reconstruction.", choices=("squared", "l1"), changes_loss=True
        ),
        "model.kl_weight": Key(
            1e-3,
            "The weight of the mean KL per latent value, beside the mean error.",
            at_least=0,
            changes_loss=True,
        ),
        "model.codebook_size": Key(
            0, "Codes that latents are rounded to. 0 is KL.", at_least=0, changes_loss=True
        ),
        "model.commitment": Key(
            0.05, "The weight of a latent's distance² from its code.", at_least=0, changes_loss=True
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
        size, channels = self.config.model.codebook_size, self._network.latent_channels
        book = codebook.blank(size, channels) if size else {}
        return Variables({"network": self._network.init(key, blank)["params"]}, stats=book)

    def update_stats(self, stats: Tree, sums: Tree) -> Tree:
        return codebook.updated(stats, sums) if stats else stats

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        model, x = self.config.model, pixels.to_values(batch["images"], self.source)
        network = self._network.clone(remat=context.remat, dtype=context.dtype)
        own = {"params": variables.params["network"]}
        moments: Any = network.apply(own, x, method="encode")
        sums, book = {}, variables.stats
        if book:
            exact, tokens = self._rounded(book, moments)
            latents = exact + jax.lax.stop_gradient(book["codes"][tokens] - exact)
            distance = jnp.sum((exact - book["codes"][tokens]) ** 2, axis=-1).mean(axis=(1, 2))
            terms = {name: jnp.full(len(x), y) for name, y in codebook.figures(book).items()}
            terms["code_distance"], penalty = distance, model.commitment * distance
            offers = -(-model.codebook_size // (4 * self.config.training.batch_size_train))
            sums = codebook.sums(book, jax.lax.stop_gradient(exact), tokens, context.keys, offers)
        else:
            latents, terms = draw(moments, context.keys), {"kl": divergence(moments)}
            penalty = model.kl_weight * terms["kl"]
        rebuilt: Any = network.apply(own, latents, method="decode")
        error = ERRORS[model.error](rebuilt - x).mean(_IMAGE_AXES)
        terms |= {"error": error, "squared_error": jnp.mean((rebuilt - x) ** 2, _IMAGE_AXES)}
        metrics = {name: Average(term) for name, term in terms.items()}
        return Loss(error + penalty, metrics=metrics, stats=sums)

    def _rounded(self, book: Tree, moments: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The latents on the unit sphere, and their tokens."""
        exact = codebook.unit(moments[..., : self._network.latent_channels])
        return exact, codebook.nearest(book, exact)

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
        own, book = {"params": variables.params["network"]}, variables.stats
        moments: Any = self._network.apply(own, x, method="encode")
        latents = moments[..., : self._network.latent_channels]
        latents = book["codes"][self._rounded(book, moments)[1]] if book else latents
        rebuilt: Any = self._network.apply(own, latents, method="decode")
        return pixels.to_levels(rebuilt, self.source)
