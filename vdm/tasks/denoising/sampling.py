"""Sampling as the `sample` keys ask: from noise, for an input, or by img2img or inpainting."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm.data import degrading
from vdm.data.dataset import Split
from vdm.data.given import Given
from vdm.data.layout import Layout
from vdm.data.source import Columns
from vdm.diffusion import guidance, noise, samplers
from vdm.diffusion.predictions import spread
from vdm.diffusion.schedules import Denoiser, Prediction
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.tasks.common import denoising, sampler
from vdm.tasks.common.autoencoders import require_multiple
from vdm.tasks.denoising import gaps
from vdm.tasks.denoising.grid import Grid
from vdm.tasks.denoising.keys import KEYS
from vdm.tasks.denoising.model import DenoisingModel, Predictor
from vdm.tasks.task import Batch, SampleRequest, Tree, Variables

_PRIOR, _SAMPLER = range(2)
_MOST_VALUES_MASKED = 2**22
_FOR_OUR_SAMPLERS = (
    *("sampler", "guidance", "threshold", "strength", "mask", "keep_steps"),
    "linear_guidance",
)


class DenoisingSampler:
    def __init__(self, task: Any, model: DenoisingModel) -> None:
        """`task` is the `DenoisingTask`, whose methods a subclass or a wrapper may have changed."""
        config, source = task.config, task.source
        self._task, self._generate = task, getattr(task, "generate", None)
        if self._generate:
            _require_no_sampler(config)
        self._sample = sample = config.sample
        self._config, self._source, self._model = config, source, model
        self._domain = model.grid.domain if model.grid else None
        self._sampler = sampler.ConfiguredSampler(sample)
        *size, last = (sample.image_size or length for length in source.layout.size)
        self._layout = source.layout.with_size((*size, sample.image_width or last))
        is_resized = self._layout != source.layout
        if is_resized and model.grid and (source.input_layout or not source.is_cropped):
            raise UserError(
                "sample.image_size can't be set: a paired model's size follows its input, and "
                "measurements change size only if they were trained in windows, with data.crop."
            )
        if is_resized and config.model.linear_start:
            raise UserError("sample.image_size can't be set: the linear start fits one size.")
        require_multiple(self._layout.shape, model.space.factor, "sample.image_size")
        self._require_steps(sample.steps)

    def sample_request(
        self, stats: Tree | None, inputs: dict[str, Any], examples: Split | None
    ) -> SampleRequest:
        if (layout := self._source.input_layout) is None:
            if "inputs" in inputs:
                raise UserError("inputs are for a paired model, and this one has none.")
            return self._unpaired_request(stats, inputs, examples)
        if inputs.keys() & {"image", "mask"} or self._sample.mask or self._sample.strength < 1:
            raise UserError("A paired model draws for its inputs, without img2img or inpainting.")
        if (wanted := inputs.get("inputs", self._sample.image or None)) is not None:
            found = self._source.given.examples(wanted, layout, "inputs")
            values = found.stacked(layout, "inputs")
            self._require_input_size(values.shape[1:-1], layout.size)
            request = SampleRequest({"inputs": values}, {"input": found.names})
            request |= self._placed(stats, found, layout)
            self._require_gaps_as_trained(stats or {}, values, found.names, layout)
            return request
        if examples is None:
            raise UserError("A paired model needs inputs. Give --input, or inputs= in Python.")
        request = SampleRequest({"inputs": examples.column("inputs")})
        return request | SampleRequest({"start": examples.column("starts")} if self._domain else {})

    def _unpaired_request(
        self, stats: Tree | None, inputs: dict[str, Any], examples: Split | None
    ) -> SampleRequest:
        layout = self._layout
        if not self._domain:
            return sampler.sample_request(self._config, inputs, self._source, layout)
        if (wanted := inputs.get("image", self._sample.image or None)) is not None:
            found = self._source.given.examples(wanted, layout, "examples to fill in")
            request = sampler.sample_request(
                self._config, inputs | {"image": found}, self._source, layout
            )
            return request | self._placed(stats, found, layout)
        request = sampler.sample_request(self._config, inputs, self._source, layout)
        if examples is not None and layout == self._source.layout:
            return request | SampleRequest({"start": examples.column("starts")})
        starts = self._domain.some_starts(stats, layout.size, max(self._sample.count, 1))
        if stats:
            self._domain.require_placed(stats, starts[0], f"a sample of {layout.size}")
        return request | SampleRequest({"start": starts}, {"start": starts.tolist()})

    def _placed(self, stats: Tree | None, found: Given, layout: Layout) -> SampleRequest:
        """Returns where on the domain the samples for those examples or inputs start."""
        if not self._domain:
            return SampleRequest()
        starts = np.full((len(found.names), len(layout.size)), -1)
        for number, (name, coordinates) in enumerate(
            zip(found.names, found.coordinates, strict=True)
        ):
            size = found.examples[number].shape[:-1]
            if layout.domain and (own := layout.start_of(size, coordinates)) is not None:
                start, rest = np.divmod(np.multiply(own, self._layout.size), layout.size)
                starts[number] = -1 if rest.any() else start
            if stats:
                self._domain.require_placed(stats, starts[number], f"the input {name}")
        return SampleRequest({"start": starts})

    def on_domain(self, stats: Tree, asked: Columns) -> Columns:
        """Returns a request's fields with what lies at each `start` in its place."""
        if not (self._domain and self._model.grid and "start" in asked):
            return asked
        size, others = self._layout.size, dict(asked)
        if "inputs" in asked:
            size = self._model.grid.target_size(asked["inputs"].shape[1:-1])
        return self._domain.at(stats, others.pop("start"), size) | others

    def _require_gaps_as_trained(
        self, stats: Tree, inputs: np.ndarray, names: list[str], layout: Layout
    ) -> None:
        if gaps.STATS[0] in stats:
            trained = gaps.Gaps(*(np.asarray(stats[name]) for name in gaps.STATS))
        elif self._config.data.get("degrade") == "mask":
            trained = self._gaps_of_mask
        else:
            if stats and np.isnan(inputs).any():
                log.warning(
                    "This model has no record of the gaps in its training inputs. Its draws are "
                    "right only if these are like them."
                )
            return
        for one, name in zip(inputs, names, strict=True):
            trained.require_like(one, name, layout)

    @functools.cached_property
    def _gaps_of_mask(self) -> gaps.Gaps:
        """For a model that keeps no record. Its data may have had further gaps of its own."""
        layout = self._source.layout
        count = int(np.clip(_MOST_VALUES_MASKED // math.prod(layout.shape), 32, 2048))
        made = gaps.Gaps.of([degrading.some_inputs(self._config.data, layout, count)])
        if not layout.is_picture:
            made.ranges[1] = np.nan
        if not layout.is_picture and len(layout.size) > 1:
            made.ranges[2] = np.nan
        return made

    def __call__(
        self, variables: Variables, keys: jax.Array, steps: int, asked: Batch, kept: int = 0
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the samples, and with `kept` a picture of that many steps of each: z above x̂."""
        space, schedule = self._model.space, self._model.schedule
        times = jax.lax.optimization_barrier(self._times(steps))
        (shape, grid), run = self._shape_and_grid(variables, asked, len(keys)), self._sampler.run
        start = schedule(times[0])
        z = start.sigma * sampler.starting_noise(noise.fold_in(keys, _PRIOR), shape, asked)
        if self._generate:
            if "image" in asked:
                raise UserError(f"task={self._config.task} samples in its own way, from no image.")
            condition, _ = self._model.conditions.for_sampling(variables.stats, asked, len(keys))
            predict = Predictor(self._model, variables, condition, None, grid)
            x = self._generate(predict, z, times, noise.fold_in(keys, _SAMPLER))
            return space.decode(variables, grid.restored(x) if grid else x), None
        denoiser = self._denoiser_from(z, variables, asked, grid)
        if "image" in asked:
            known = jnp.nan_to_num(space.encode(variables, asked["image"]))
            if "mask" in asked:
                is_open = sampler.is_open(asked["mask"], space.factor)
                denoiser = guidance.inpainting(denoiser, schedule, known, is_open)
                run = guidance.resampling(run, self._sample.resample)
                known = jnp.where(is_open & (self._sample.strength == 1), 0, known)
            z += start.alpha * known
        if kept:
            shown = times[np.unique(np.linspace(0, len(times) - 2, kept).round().astype(int))]
            frames = jax.new_ref(jnp.zeros((len(shown), 2, *z.shape)))
            denoiser = guidance.recording(denoiser, shown, frames)

        x = run(denoiser, schedule, times, z, noise.fold_in(keys, _SAMPLER))
        samples = space.decode(variables, grid.restored(x) if grid else x)
        if "mask" in asked:  # An autoencoder would blur what is known.
            samples = jnp.where(sampler.is_white(asked["mask"]), samples, asked["image"])
        return samples, self._strips(variables, frames[...], shown) if kept else None

    def invert(self, variables: Variables, keys: jax.Array, steps: int, asked: Batch) -> jax.Array:
        schedule, times = self._model.schedule, jax.lax.optimization_barrier(self._times(steps))
        _, grid = self._shape_and_grid(variables, asked, len(keys))
        x = self._model.space.encode(variables, asked["given"])
        x = jnp.nan_to_num(grid.residual(x)) if grid else x
        model = (self._sampler.run, self._denoiser_from(x, variables, asked, grid), schedule)
        return samplers.invert(*model, times, x, keys) / schedule(times[0]).sigma

    def noise_shape(self, input_shape: tuple[int, ...] | None) -> tuple[int, ...]:
        shape, on_grid = self._model.space.shape(self._layout.shape), self._model.grid
        if on_grid and input_shape:
            return (*on_grid.target_size(input_shape[:-1]), shape[-1])
        return shape

    def _shape_and_grid(
        self, variables: Variables, asked: Batch, count: int
    ) -> tuple[tuple[int, ...], Grid | None]:
        shape = self.noise_shape(asked["inputs"].shape[1:] if "inputs" in asked else None)
        on_grid = self._model.grid
        if on_grid is None:
            return shape, None
        return shape, on_grid(variables.stats, (count, *shape), asked.get("inputs"), asked)

    def _times(self, steps: int) -> jax.Array:
        """A strength below 1 takes that share of the steps."""
        self._require_steps(steps)
        schedule, start = self._model.schedule, self._sample.strength
        if schedule.steps:
            start = math.ceil(round(start * schedule.steps, 6)) / schedule.steps
        return self._sampler.times(schedule, math.ceil(round(steps * start, 6)), start)

    def _require_input_size(self, size: tuple[int, ...], usual: tuple[int, ...]) -> None:
        """Tiles serve a model whose every window is alike, which a forecast's aren't."""
        data, layout = self._config.data, self._source.layout
        is_longer = len(usual) == 1 and usual > layout.size
        is_forecast = is_longer or data.degrade_args.get("at_end")
        is_cut = not (layout.is_picture or self._source.is_cropped) and any(np.less(size, usual))
        if size != usual and (is_forecast or is_cut):
            advice = " Put NaN where it should draw." if data.degrade == "mask" else ""
            raise UserError(
                f"The inputs have the size {size}, but this model takes {usual}.{advice}"
            )

    def _require_steps(self, steps: int) -> None:
        if 0 < (most := self._model.schedule.steps) < steps:
            raise UserError(f"sample.steps is {steps}, but the schedule has only {most}.")

    def _denoiser_from(
        self, z: jax.Array, variables: Variables, asked: Batch, grid: Grid | None
    ) -> Denoiser:
        def denoise(z: jax.Array, t: jax.Array, **extra: jax.Array) -> Prediction:
            return self.denoiser(variables, asked, len(z), grid, **extra)(z, t)

        return self._task.sampling_denoiser(denoise, z)

    def denoiser(
        self, variables: Variables, asked: Batch, count: int, grid: Grid | None, /, **extra: Any
    ) -> Denoiser:
        """Returns the denoiser with the config's guidance and threshold."""
        model, sample = self._model, self._sample
        condition, absent = model.conditions.for_sampling(variables.stats, asked, count)

        def guided(z: jax.Array, t: jax.Array) -> Prediction:
            def predict(variables: Variables, is_guided: bool) -> Prediction:
                def given(condition: Batch) -> Denoiser:
                    predictor = Predictor(model, variables, condition, None, grid)
                    return functools.partial(predictor.denoise, **extra)

                without = absent if is_guided else None
                return denoising.guided(given, condition, without, sample)(z, t)

            return self._task.guided_prediction(variables, predict)

        denoiser: Denoiser = guided
        if sample.linear_guidance != 1:
            weaker = model.linear_start(variables).linear
            denoiser = guidance.guided(guided, weaker, sample.linear_guidance)
        if sample.threshold == "static":
            return guidance.clipped(denoiser, model.schedule, sample.threshold_limit or 1)
        if sample.threshold == "dynamic":
            limits = (sample.threshold_percentile, sample.threshold_limit or math.inf)
            return guidance.thresholded(denoiser, model.schedule, *limits)
        return denoiser

    def _strips(self, variables: Variables, frames: jax.Array, times: jax.Array) -> jax.Array:
        alpha, sigma, _ = self._model.schedule(times).against(frames[:, 0])
        frames = frames.at[:, 0].divide(spread(alpha, sigma))
        flat = frames.reshape(-1, *frames.shape[2:])
        cells = jax.lax.map(lambda x: self._model.space.decode(variables, x), flat)
        _, count, height, width, channels = cells.shape
        cells = cells.reshape(len(times), 2, count, height, width, channels)
        return cells.transpose(2, 1, 3, 0, 4, 5).reshape(count, 2 * height, -1, channels)


def _require_no_sampler(config: ConfigDict) -> None:
    for name in _FOR_OUR_SAMPLERS:
        if config.sample[name] != KEYS[f"sample.{name}"].default:
            raise UserError(f"task={config.task} samples in its own way, without sample.{name}.")
