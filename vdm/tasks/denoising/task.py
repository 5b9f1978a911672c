"""The weighted denoising loss as a task."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.keys import Key, checked
from vdm.data.dataset import Split
from vdm.data.source import Columns, Source
from vdm.diffusion import augmentation, noise, times
from vdm.diffusion.bound import Density
from vdm.diffusion.objectives import ERRORS, OBJECTIVES, Objective, Weighted
from vdm.diffusion.predictions import Parametrisation
from vdm.diffusion.schedules import Denoiser, Prediction, Schedule, differentiable_time_of
from vdm.errors import UserError
from vdm.tasks.common import conditions, denoising
from vdm.tasks.common.autoencoders import require_multiple
from vdm.tasks.common.standardising import is_fitted_to_fields
from vdm.tasks.common.weighting import Weighting
from vdm.tasks.denoising import gaps, sizing
from vdm.tasks.denoising.grid import DOMAIN_STATS
from vdm.tasks.denoising.keys import KEYS, check, fitted_sizes
from vdm.tasks.denoising.model import DenoisingModel, Predictor, density, is_wide
from vdm.tasks.denoising.sampling import DenoisingSampler
from vdm.tasks.task import (
    Batch,
    Context,
    Curve,
    Loss,
    SampleRequest,
    Tree,
    Variables,
    image_spec,
    with_values,
)

_CONTINUOUS_SAMPLE_STEPS = 50
# The uses of an example's key.
_LATENT, _EPS, _CONDITION, _DROPOUT, _AUGMENTATION = range(5)


class Inputs(NamedTuple):
    """What a loss needs of a batch.

    Attributes:
      x: The examples as the model sees them: pixels in [−1, 1], latents or standardised values.
      predict: The network, with the batch's conditions and with dropout.
      is_known: In x's shape, False where a measurement is missing.
    """

    x: jax.Array
    predict: Predictor
    is_known: jax.Array


class DenoisingTask(conditions.ConditionalTask):
    """Diffusion or flow matching.

    A subclass may override `inputs`, `loss`, `extra_conditions` and `sampling_denoiser`. If it has
    a method `generate(predict, z, times, keys)`, that takes the sampler's place: it carries z from
    `times[0]` down to 0, and returns x.
    """

    keys = KEYS
    frozen_parts: ClassVar[tuple[str, ...]] = ("autoencoder",)
    sizing = sizing
    # Other measurements have other units and other gaps.
    refitted_stats = (
        *conditions.ConditionalTask.refitted_stats,
        *("values_mean", "values_scale", "inputs_mean", "inputs_scale", "is_ever_known"),
        *("place_mean", "shares_gaps", "guess", "residual_scale"),
        *("values_knots", "values_snaps", "inputs_knots", "inputs_snaps"),
        *(*gaps.STATS, *DOMAIN_STATS),
    )

    def __init__(self, config: ConfigDict, source: Source) -> None:
        self._sizes = fitted_sizes(config.model, source.layout)
        config = with_values(config, self._sizes)
        super().__init__(config, source)
        check(config, source)
        self.model = DenoisingModel(config, source, self.extra_conditions)
        self.conditions = self.model.conditions
        require_multiple(source.image_shape, self.model.space.factor, "data.image_size")
        self._sampling = DenoisingSampler(self, self.model)
        self._weighting = Weighting(config.model)
        self._objective = _build_objective(config.model, self.model.parametrisation)
        error = plugins.find("model.error", config.model.error, ERRORS)
        args, delta = config.model.error_args.to_dict(), config.model.huber_delta
        self._error = plugins.bind(error, "model.error_args", args, delta=delta)
        self.timesteps = self.model.schedule.steps
        self.latent_channels = self.model.space.channels
        self.transforms_channels = is_fitted_to_fields(config.data) and not source.layout.is_picture
        self.lacks_density = "in latents" if config.model.autoencoder else ""
        if self.model.grid:
            self.lacks_density = "of measurements or pairs"

    @property
    def found(self) -> dict[str, Any]:
        return self._sizes | super().found

    def raw_example_spec(self) -> dict[str, Any]:
        inputs = self.model.grid.raw_spec() if self.model.grid else {}
        return {"images": image_spec(self.source), **self.conditions.raw_spec(), **inputs}

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        static = self.model.grid.static_spec() if self.model.grid else {}
        return self.model.space.spec() | self.conditions.spec() | self._input_spec() | static

    def condition_fields(self) -> tuple[str, ...]:
        return (*super().condition_fields(), *self._input_spec())

    def _input_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.model.grid.spec() if self.model.grid else {}

    def image_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the fields that `density` needs."""
        return self.model.space.spec()

    def encoded_fields(self, variables: Variables, split: Split) -> dict[str, Any]:
        space, grid = self.model.space, self.model.grid
        inputs = grid.encoded(variables.stats, split) if grid else {}
        return super().encoded_fields(variables, split) | space.encoded(variables, split) | inputs

    def init(self, key: jax.Array) -> Variables:
        return self.model.init(key, self.source.image_shape)

    def prepare(self, variables: Variables, train: Any) -> Variables:
        stats = self.conditions.fitted_stats(train)
        stats |= self.model.space.fitted_stats(variables, train)
        if self.model.grid:
            stats |= self.model.grid.fitted_stats(variables.replace(stats=stats), train)
        return variables.replace(stats=stats)

    def extra_conditions(self, z: jax.Array) -> Batch:
        """Returns further conditions for the network, as they are wherever a call gives none."""
        return {}

    def inputs(self, variables: Variables, batch: Batch, context: Context) -> Inputs:
        """Returns the batch's clean examples, and the network that is to denoise them."""
        model, keys = self.model, context.keys
        x, grid = model.space.draw(variables, batch, noise.fold_in(keys, _LATENT)), None
        if model.grid:
            given = batch.get("input_values")
            grid = model.grid(variables.stats, x.shape, given, batch, ~jnp.isnan(x))
            x = grid.residual(x)
        dropping = noise.fold_in(keys, _CONDITION) if context.training else None
        condition = model.conditions.of_batch(variables.stats, batch, dropping)
        if context.training and (rate := self.config.model.augmentation):
            x, labels = augmentation.augmented(x, noise.fold_in(keys, _AUGMENTATION), rate)
            condition["augmentation"] = labels
        training = context.replace(keys=noise.fold_in(keys, _DROPOUT)) if context.training else None
        is_known = grid.is_known if grid else jnp.ones(x.shape, bool)
        return Inputs(x, Predictor(model, variables, condition, training, grid), is_known)

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        model, (x, predict, is_known) = self.model, self.inputs(variables, batch, context)
        eps = noise.normal(noise.fold_in(context.keys, _EPS), x.shape[1:])
        t, factor = self._times(context)
        errors = self._error(denoising.output_error(model.parametrisation, predict, x, eps, t))
        weight = jnp.ones(len(t))
        if model.grid:  # An example counts for the share of its values that are known.
            errors, weight = errors * is_known, is_known.reshape(len(t), -1).mean(axis=1)
        total = factor * errors.reshape(len(t), -1).mean(axis=1)
        if context.training:
            return Loss(total, weight)
        return Loss(total, weight, {"loss_by_time": denoising.loss_by_time(t, total, weight)})

    def _times(self, context: Context) -> tuple[jax.Array, jax.Array]:
        """Returns each example's time, and the weight on its output's error."""
        schedule, weighting = self.model.schedule, self._weighting
        t = self._objective.times(context.uniforms)
        if not (context.training and weighting):
            return t, self._objective.weight_on_output(t)
        drawn = times.Times(t, jnp.ones_like(t))
        if weighting.masses is not None:
            drawn = times.draw(context.uniforms, jnp.asarray(weighting.masses))
            t = schedule.trained_time(drawn.t)
        factor = drawn.weight * weighting(t, schedule(t).gamma)
        return t, factor * self._objective.weight_on_output(t)

    def describe_evaluation(self) -> dict[str, Any]:
        model = self.config.model
        return {key: model[key] for key in ("schedule", "prediction", "objective", "error")}

    def curves(self, variables: Variables, metrics: Mapping[str, np.ndarray]) -> dict[str, Curve]:
        if "loss_by_time" not in metrics:  # A subclass's loss needn't have it.
            return {}
        return denoising.curves(metrics["loss_by_time"])

    def schedule(self, params: Tree) -> Schedule:
        return self.model.schedule

    def conditions_for(self, variables: Variables, conditioning: Any) -> Mapping[str, Any]:
        """Returns what `denoiser` is asked, for one or more labels or prompts."""
        if self.model.grid:
            raise UserError(
                "A denoiser, or predict_noise, isn't for task=denoising on measurements or pairs."
            )
        if conditioning is None:
            return {}
        if isinstance(conditioning, jax.core.Tracer) and self.conditions.takes("label"):
            return {"labels": conditioning.ravel()}
        name = "prompt" if np.asarray(conditioning).dtype.kind in "UO" else "label"
        field = "text" if name == "prompt" else "labels"
        with jax.ensure_compile_time_eval():
            request = self.conditions.sample_request(variables.stats, None, {name: conditioning})
            return {field: request.arrays(np.arange(np.size(conditioning)))[field]}

    def denoiser(self, variables: Variables, asked: Batch) -> Denoiser:
        def denoise(z: jax.Array, t: jax.Array) -> Any:
            absent = self.conditions.absent(variables.stats, len(z))
            condition = {n: jnp.broadcast_to(asked.get(n, x), x.shape) for n, x in absent.items()}
            return self.model.denoiser(variables, condition)(z, t)

        return denoise

    def predict_noise(
        self, variables: Variables, z: jax.Array, gamma: jax.Array, asked: Batch
    ) -> jax.Array:
        if gamma.ndim > 1:
            raise UserError("A denoising model takes one gamma for a whole example.")
        t = differentiable_time_of(self.model.schedule, gamma)
        return self.denoiser(variables, asked)(z, t).eps

    def density(self, variables: Variables, batch: Batch, timesteps: int) -> Density:
        """Returns the model's density, without guidance.

        It is given the batch's class and text if it has them, but never its `reference`, which is
        made of the image itself.
        """
        model, stats = self.model, variables.stats
        condition = absent = model.conditions.absent(stats, len(batch["images"]))
        if absent.keys() <= batch.keys():
            condition = model.conditions.of_batch(stats, batch, None)
            condition |= {name: x for name, x in absent.items() if name == "reference"}
        denoiser = model.denoiser(variables, condition)
        return density(denoiser, model.schedule, self.source.levels, self.config.sample, timesteps)

    def describe_density(self, fields: Collection[str]) -> dict[str, Any]:
        """Returns what a reader needs to know beside the likelihood of such examples."""
        sample, kinds = self.config.sample, {"labels": "class", "text": "text"}
        return {
            "bound_given": [kind for field, kind in kinds.items() if field in fields],
            "bound_variance": "beta" if is_wide(sample) else "posterior",
            "bound_clips": sample.threshold != "none",
        }

    def default_sample_steps(self) -> int:
        return self.model.schedule.steps or _CONTINUOUS_SAMPLE_STEPS

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **inputs: Any
    ) -> SampleRequest:
        stats = None if variables is None else variables.stats
        given = self._sampling.sample_request(stats, inputs, examples)
        return given | self.conditions.sample_request(stats, examples, inputs)

    def noise_shape(self, asked: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns the shape that one sample starts from, given that sample's fields."""
        return self._sampling.noise_shape(asked["inputs"].shape if "inputs" in asked else None)

    def standardised(self, stats: Tree, asked: Columns) -> Columns:
        space = self.model.space
        parts: dict[str, Any] = {"image": space, "given": space, "inputs": self.model.grid}
        return {
            name: part.standardised(stats, x) if (part := parts.get(name)) else x
            for name, x in self._sampling.on_domain(stats, asked).items()
        }

    def in_units(self, stats: Tree, samples: Any, asked: Columns) -> Any:
        samples = self.model.space.in_units(stats, samples)
        if self.config.data.get("degrade") != "mask":
            return samples
        xp = samples.__array_namespace__()
        return xp.where(xp.isnan(asked["inputs"]), samples, asked["inputs"]).astype(samples.dtype)

    def to_user(self, samples: Any) -> Any:
        layout = self.source.layout
        return samples if layout.is_picture else layout.to_user(samples)

    def sampling_denoiser(self, denoise: Callable[..., Prediction], z: jax.Array) -> Denoiser:
        """Returns what the sampler calls, once for each batch that starts from z.

        `denoise(z, t, **extra_conditions)` has the config's guidance and threshold.
        """
        return denoise

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        return self._sampling(variables, keys, steps, asked)[0]

    def invert(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        """Returns the noise from which `sample` draws the examples that are `given`."""
        return self._sampling.invert(variables, keys, steps, asked)

    def sample_with_steps(
        self, variables: Variables, keys: jax.Array, steps: int, **asked: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        return self._sampling(variables, keys, steps, asked, self.config.sample.keep_steps)


def _build_objective(model: ConfigDict, parametrisation: Parametrisation) -> Objective:
    part, args = plugins.find("model.objective", model.objective, OBJECTIVES), model.objective_args
    objective = plugins.bind(part, "model.objective_args", args.to_dict())
    if model.objective not in OBJECTIVES:
        return Weighted(parametrisation, objective)
    for name, value in args.items():
        least = None if name in ("mean", "bias") else 0
        checked(f"model.objective_args.{name}", Key(0.0, "", above=least), value)
    return objective(parametrisation)
