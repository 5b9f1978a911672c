"""Predicting masked tokens as a task (Chang et al. 2022, 2023)."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.config.keys import Key, Setting
from vdm.data.columns import Lazy
from vdm.data.dataset import Split
from vdm.data.source import Source
from vdm.diffusion import masking, noise
from vdm.errors import UserError
from vdm.nets import codebook
from vdm.nets.transformers import TokenUViT
from vdm.tasks.common import conditions, modules, sampler, styledrop, unmasking
from vdm.tasks.common.autoencoders import FrozenAutoencoder, require_multiple
from vdm.tasks.task import (
    Average,
    Batch,
    Context,
    Loss,
    SampleRequest,
    Tree,
    Variables,
    image_spec,
    require_pictures,
)

_OF_NETWORK = {
    "model.width": Key(768, "The number of channels in the transformer.", at_least=4),
    "model.depth": Key(12, "The number of blocks in the transformer.", at_least=0),
    "model.head_width": Key(
        64, "The channels of each head of attention. 0 is one head.", at_least=0
    ),
    "model.dropout": Key(0.1, "Dropout has this rate.", at_least=0, below=1),
    **modules.OF_TRANSFORMERS,
}
KEYS = {
    **modules.keys("uvit", _OF_NETWORK),
    "model.label_smoothing": Key(
        0.1, "Training spreads this share of each target over all tokens.", at_least=0, below=1
    ),
    "model.autoencoder": Key(
        "",
        "The tokeniser is this checkpoint, or this recipe's run. Without one, levels are tokens.",
        is_checkpoint=True,
        changes_loss=True,
    ),
    "model.autoencoder_args": Key(
        {}, "The autoencoder has this architecture. Empty reads it from its run.", is_filled=True
    ),
    "model.cache_latents": Key(
        True, "The data is tokenised only once, unless it is augmented or streamed."
    ),
    **{name: key for name, key in conditions.KEYS.items() if name != "sample.guidance_interval"},
    **styledrop.KEYS,
    **unmasking.keys("confidence"),
    "sample.image": Setting(
        "", "The pictures that inpainting fills in. `--input` sets it.", is_path=True
    ),
    "sample.mask": Setting(
        "", "A picture or a folder of them, white where inpainting is to draw.", is_path=True
    ),
}
_MOST_SAMPLE_STEPS = 36
# The uses of an example's key.
_MASK, _CONDITION, _DROPOUT, _BOUND = range(4)


class MaskedTask(conditions.ConditionalTask):
    """Predicts masked tokens, and samples by filling them in."""

    keys = KEYS
    frozen_parts: ClassVar[tuple[str, ...]] = ("autoencoder",)

    def __init__(self, config: ConfigDict, source: Source) -> None:
        super().__init__(config, source)
        require_pictures(source, f"task={config.task}")
        model = config.model
        if model.width % math.lcm(4, model.head_width or 1):
            raise UserError("model.width must be a multiple of 4, and of model.head_width.")
        self.tokens = CodebookTokens(config, source) if model.autoencoder else PixelTokens(source)
        self.conditions = conditions.Conditions(config, source)
        self._mask_id, self._places = self.tokens.choices, math.prod(self.tokens.shape)
        settings = modules.settings(model, [*_OF_NETWORK, "model.classes"])
        settings |= {"patch_size": 1, "choices": self._mask_id}
        self._network = modules.network(model, "uvit", TokenUViT, **settings)

    def raw_example_spec(self) -> dict[str, Any]:
        return {"images": image_spec(self.source), **self.conditions.raw_spec()}

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.tokens.spec() | self.conditions.spec()

    def encoded_fields(self, variables: Variables, split: Split) -> dict[str, Any]:
        return super().encoded_fields(variables, split) | self.tokens.encoded(
            variables.frozen, split
        )

    def init(self, key: jax.Array) -> Variables:
        stats = self.conditions.blank_stats()
        condition = self.conditions.for_network(self.conditions.absent(stats, 1))
        grid = self._grid(jnp.zeros((1, self._places), int))
        first_call = (self._network, key, grid, condition, None)
        logits = (1, self._places, self.tokens.choices)
        params = modules.initial_params(self.config.model.network, *first_call, shape=logits)
        return Variables({"network": params}, self.tokens.blank(), stats)

    def prepare(self, variables: Variables, train: Any) -> Variables:
        return variables.replace(stats=self.conditions.fitted_stats(train))

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Returns the cross-entropy of a masked token, in nats."""
        keys, training = context.keys, context.training
        truth = self.tokens.of_batch(variables.frozen, batch).reshape(len(keys), -1)
        is_masked = masking.cosine_mask(noise.fold_in(keys, _MASK), context.uniforms, self._places)
        dropping = noise.fold_in(keys, _CONDITION) if training else None
        condition = self.conditions.of_batch(variables.stats, batch, dropping)
        logits = self.logits(
            variables,
            jnp.where(is_masked, self._mask_id, truth),
            condition,
            context.replace(keys=noise.fold_in(keys, _DROPOUT)) if training else None,
        )
        each = masking.surprise(logits, truth, self.config.model.label_smoothing if training else 0)
        count, hits = is_masked.sum(axis=1), jnp.sum(is_masked & (logits.argmax(-1) == truth), 1)
        return Loss(jnp.sum(each * is_masked, axis=1), count, {"accuracy": Average(hits, count)})

    def evaluated_loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Adds the bound in bits/dim, where the tokens are the pixels themselves."""
        loss = self.loss(variables, batch, context)
        if self.config.model.autoencoder:
            return loss
        truth = self.tokens.of_batch(variables.frozen, batch).reshape(len(context.keys), -1)
        keys = noise.fold_in(context.keys, _BOUND)
        weights = masking.mask_by_count(keys, context.uniforms, truth, self._places)
        condition = self.conditions.of_batch(variables.stats, batch, None)
        logits = self.logits(variables, jnp.where(weights > 0, self._mask_id, truth), condition)
        bits = jnp.mean(weights * masking.surprise(logits, truth), axis=1) / math.log(2)
        return loss.replace(metrics={**loss.metrics, "bpd": Average(bits)})

    def describe_evaluation(self) -> dict[str, Any]:
        model = self.config.model
        return {} if model.autoencoder else {"bound_given": list(model.conditions)}

    def logits(
        self,
        variables: Variables,
        tokens: jax.Array,
        condition: Batch,
        training: Context | None = None,
    ) -> jax.Array:
        """Returns the logits for [n, places] tokens."""
        inputs = (self._grid(tokens), self.conditions.for_network(condition))
        own, keys = {"params": variables.params["network"]}, training and training.keys
        network = modules.for_context(self._network, training)
        logits = network.apply(own, *inputs, keys)
        if logits.shape != (wanted := (*tokens.shape, self._mask_id)):
            raise UserError(f"The network returned shape {logits.shape}, but must return {wanted}.")
        return logits

    def default_sample_steps(self) -> int:
        return min(self._places, _MOST_SAMPLE_STEPS)

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **inputs: Any
    ) -> SampleRequest:
        stats = None if variables is None else variables.stats
        given = sampler.sample_request(self.config, inputs, self.source)
        return given | self.conditions.sample_request(stats, examples, inputs)

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        sample, frozen = self.config.sample, variables.frozen
        tokens = jnp.full((len(keys), *self.tokens.shape), self._mask_id)
        if "mask" in asked:
            is_open = sampler.is_open(asked["mask"], self.tokens.factor)
            tokens = jnp.where(is_open, tokens, self.tokens.encode(frozen, asked["image"]))
        drawn = masking.decode(
            functools.partial(self._guided_logits, variables, asked),
            *(tokens.reshape(len(keys), -1), self._mask_id, keys, steps),
            **unmasking.choices(sample),
            gumbel_mode="low",  # Stored runs keep their samples.
        )
        images = self.tokens.decode(frozen, drawn.reshape(tokens.shape))
        if "mask" in asked:  # An autoencoder would blur what is known.
            return jnp.where(sampler.is_white(asked["mask"]), images, asked["image"])
        return images

    def _guided_logits(
        self, variables: Variables, asked: Batch, tokens: jax.Array, done: jax.Array
    ) -> jax.Array:
        """Classifier-free guidance rises from 1, since at first it would only cost variety."""
        sample = self.config.sample
        condition, absent = self.conditions.for_sampling(variables.stats, asked, len(tokens))

        def predict(variables: Variables, is_guided: bool) -> jax.Array:
            plain = self.logits(variables, tokens, condition)
            if not is_guided or sample.guidance == 1 or absent is None:
                return plain
            without = self.logits(variables, tokens, absent)
            return plain + done * (sample.guidance - 1) * (plain - without)

        return self.guided_prediction(variables, predict, strength=done)

    def _grid(self, tokens: jax.Array) -> jax.Array:
        """A pixel's channels lie side by side."""
        return tokens.reshape(len(tokens), self.tokens.shape[0], -1)


class PixelTokens:
    """The pixels' own levels as tokens. Those are [n, *shape], and each is below `choices`."""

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
    """The codes of a frozen, quantising autoencoder."""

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
