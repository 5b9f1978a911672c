"""The bound as a task's loss, with its keys, its times, its sampling and its figures."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from vdm.config.keys import Key, Setting
from vdm.data import windows
from vdm.data.dataset import Split
from vdm.data.source import Columns, Source
from vdm.diffusion import guidance, noise, samplers, times
from vdm.diffusion.bound import Bound, Density, VdmLevels, bound_noise, variational_bound
from vdm.diffusion.schedules import (
    LEARNED_SCHEDULES,
    Denoiser,
    VariancePreserving,
    mean_over_values,
    noise_denoiser,
    require_one_gamma,
)
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.tasks.common import modules, sampler, weighting
from vdm.tasks.protocols import Reporting, Sampling
from vdm.tasks.task import (
    Average,
    Batch,
    Context,
    Curve,
    Loss,
    SampleRequest,
    Task,
    Tree,
    Variables,
    scored_share,
)
from vdm.tasks.variational import sizing
from vdm.tasks.variational.predictor import NETWORK_KEYS, Predictor

_TIME_BINS = 16
_CURVE_TIMES = np.linspace(0, 1, 101, dtype=np.float32)
# The uses of an example's key. `bound_noise` has 1 and 2.
_TIME, _DROPOUT, _PRIOR, _SAMPLER, _DECODER = 0, 3, 4, 5, 6
_GAMMA_MIN, _USUAL_LEVELS = -13.3, 256

KEYS = {
    "model_type": Key(
        "model_vdm",
        "It has no effect, and is in google-research/vdm's configs.",
        choices=("model_vdm",),
    ),
    "model.vocab_size": Key(
        256, "The number of levels that a value can take.", at_least=2, at_most=65536
    ),
    "model.sm_n_timesteps": Key(
        0, "T, the number of the diffusion's steps. 0 is continuous time.", at_least=0
    ),
    "model.antithetic_time_sampling": Key(True, "Spread a batch's times evenly over [0, 1]."),
    "model.importance_sampling": Key(
        "none",
        "Draw γ where the loss is: from a `fixed` normal density, or from an `adaptive` one. The "
        "bound's mean stays the same.",
        choices=("none", "fixed", "adaptive"),
    ),
    "model.importance_centre": Key(-8.0, "The mean of γ under `fixed` importance sampling."),
    "model.importance_deviation": Key(
        3.5, "The standard deviation of γ under `fixed` importance sampling.", above=0
    ),
    "model.importance_weights": Key(
        True,
        "Without them, training counts each γ as often as it is drawn. Every figure is still the "
        "bound.",
    ),
    "model.importance_in_eval": Setting(
        True, "Use importance sampling in evaluation too, in place of uniform times."
    ),
    "model.gamma_type": Key(
        "learnable_scalar",
        "The noise schedule: `fixed`, `learnable_scalar`, `learnable_nnet`, `learnable_pinned` "
        "(whose shape minimises the variance), or your own.",
        is_part=True,
    ),
    "model.gamma_args": Key({}, "Arguments for the noise schedule."),
    "model.gamma_min": Key(
        _GAMMA_MIN,
        "γ(0) before training, where γ = log(σ²/α²). The default is for 256 levels, and with more "
        "it is lowered so that they lie as many σ apart.",
    ),
    "model.gamma_min_as_given": Key(
        False,
        "Never lower `model.gamma_min` for more than 256 levels. It is filled in for weights that "
        "were trained so.",
        is_filled=True,
    ),
    "model.gamma_max": Key(5.0, "γ(1) before training, where γ = log(σ²/α²)."),
    **NETWORK_KEYS,
    "model.sample_softmax": Setting(
        False, "End sampling with a draw from the decoder, in place of its most likely level."
    ),
    **weighting.KEYS,
    **sampler.keys("ancestral"),
    "sample.image": Setting(
        "", "The pictures that inpainting fills in. `--input` sets it.", is_path=True
    ),
    "sample.mask": Setting(
        "", "A picture or a folder of them, white where inpainting is to draw.", is_path=True
    ),
    "sample.resample": sampler.RESAMPLE,
}


class _Warped(NamedTuple):
    """Each example's time as a pinned schedule's shape moves it, and that warp's slope."""

    t: jax.Array
    slope: jax.Array


class VariationalTask(Task, Sampling, Reporting):
    """A Variational Diffusion Model (Kingma et al. 2021), whose loss is the bound in bits/dim."""

    keys = KEYS
    loss_name = "bpd"
    loss_is_bound = True
    sizing = sizing

    def __init__(self, config: ConfigDict, source: Source) -> None:
        super().__init__(config, source)
        model = config.model
        _check(model, source)
        self._levels = VdmLevels(model.vocab_size)
        ends = _gamma_range(model)
        fields = ends | {"image_shape": tuple(source.image_shape)}
        self._gamma = modules.build(model, "gamma_type", "gamma_args", LEARNED_SCHEDULES, **fields)
        self.predictor = Predictor(config, source.image_shape, ends, _DROPOUT)
        # With T steps the shape moves the bound itself, and trains on that.
        self._learns_warp = model.gamma_type == "learnable_pinned" and not model.sm_n_timesteps
        self._sampler = sampler.ConfiguredSampler(config.sample)
        self._weighting = weighting.Weighting(model)
        self._is_weighted = bool(self._weighting) or not model.importance_weights
        self.timesteps: int = model.sm_n_timesteps

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        shape, dtype = self.source.image_shape, np.min_scalar_type(self._levels.count - 1)
        spec = {
            "images": jax.ShapeDtypeStruct(shape, dtype),
            # This is no label. It is 1 if the image was augmented, and 0 otherwise.
            "conditioning": jax.ShapeDtypeStruct((), np.float32),
        }
        if self.source.has_whole_pictures:
            spec[windows.SCORED] = jax.ShapeDtypeStruct(*windows.scored_field(shape))
        return spec

    def image_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the fields that `density` needs."""
        return self.example_spec()

    def init(self, key: jax.Array) -> Variables:
        network_key, gamma_key = jax.random.split(key)
        variables = self.predictor.init(network_key)
        gamma = modules.initial_params(
            self.config.model.gamma_type, self._gamma, gamma_key, jnp.zeros(1)
        )
        self._check_gammas_shape(gamma)
        params = {name: own for name, own in (variables.params | {"gamma": gamma}).items() if own}
        is_adaptive = self.config.model.importance_sampling == "adaptive"
        stats = variables.stats | ({"loss_by_time": times.no_moments()} if is_adaptive else {})
        return Variables(params, stats=stats)

    def _check_gammas_shape(self, params: Tree) -> None:
        count, shape = len(_CURVE_TIMES), tuple(self.source.image_shape)
        gamma = jax.eval_shape(self._gamma.apply, {"params": params}, _CURVE_TIMES)
        broadcasts = gamma.shape[:1] == (count,) and gamma.ndim == 1 + len(shape)
        broadcasts &= all(n in (1, m) for n, m in zip(gamma.shape[1:], shape, strict=False))
        if gamma.size != count and not broadcasts:
            raise UserError(
                f"The schedule {self.config.model.gamma_type} gave the shape {gamma.shape} for "
                f"{count} times. For each time it must give one γ, or an array of the shape "
                f"{shape}, in which any axis may have the length 1."
            )

    def prepare(self, variables: Variables, train: Any) -> Variables:
        for gamma in self._gamma_curves(variables.params).T:
            rises = (np.diff(gamma) >= 0).all() and gamma[0] < gamma[-1]
            if not (rises and np.isfinite(gamma).all()):
                raise UserError(
                    f"The schedule {self.config.model.gamma_type} must give a finite γ that rises "
                    f"with t, since γ = log(σ²/α²). It goes from {gamma[0]:.3g} at t = 0 by "
                    f"{gamma[len(gamma) // 2]:.3g} to {gamma[-1]:.3g} at t = 1."
                )
        return variables.replace(
            stats=variables.stats | self.predictor.fitted(windows.covered(train))
        )

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Returns one draw of each example's bound, in bits/dim."""
        drawn = self._times(variables, context)
        return self._loss(variables, batch, context, drawn, self._warped(variables.params, drawn.t))

    def evaluated_loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        """Returns the bound. A subclass's own loss is reported beside it, as `objective`."""
        bound = VariationalTask.loss(self, variables, batch, context)
        if type(self).loss is VariationalTask.loss:
            return bound
        own = self.loss(variables, batch, context)
        metrics = {**own.metrics, **bound.metrics, "objective": Average(own.total, own.weight)}
        return bound.replace(metrics=metrics)

    def gradient(
        self, variables: Variables, batch: Batch, context: Context, scale: jax.Array
    ) -> tuple[Tree, Loss]:
        """By default this is `Task.gradient`, which is `jax.grad` of `loss`.

        A pinned schedule's shape trains on the squared diffusion term, in the same pass. With a
        weighting, the network trains on that and the schedule still on the bound. Otherwise the
        schedule would move to where the weight is low.
        """
        is_our_loss = type(self).loss is VariationalTask.loss
        of_bound = self._gradient_with_warp if self._learns_warp else super().gradient
        if is_our_loss and not self._is_weighted:
            return of_bound(variables, batch, context, scale)

        def weighted(params: Tree) -> tuple[jax.Array, Loss]:
            loss = self.loss(variables.replace(params=params), batch, context)
            total = loss.total
            if self._is_weighted and "weighted_bpd_diff" not in loss.metrics:
                raise UserError("For a weighting, a subclass's loss must keep the bound's metrics.")
            if self._is_weighted:
                total += loss.metrics["weighted_bpd_diff"].total - loss.metrics["bpd_diff"].total
            return scale * jnp.sum(total), loss

        grads, loss = jax.grad(weighted, has_aux=True)(variables.params)
        if "gamma" in grads and (self._is_weighted or self._learns_warp):
            grads["gamma"] = of_bound(variables, batch, context, scale)[0]["gamma"]
        return grads, loss

    def _gradient_with_warp(
        self, variables: Variables, batch: Batch, context: Context, scale: jax.Array
    ) -> tuple[Tree, Loss]:
        drawn = self._times(variables, context)
        warped, to_params = jax.vjp(lambda params: self._warped(params, drawn.t), variables.params)

        def scaled_total(params: Tree, warped: _Warped) -> tuple[jax.Array, Loss]:
            loss = self._loss(variables.replace(params=params), batch, context, drawn, warped)
            return scale * jnp.sum(loss.total), loss

        differentiate = jax.grad(scaled_total, (0, 1), has_aux=True)
        (grads, at_warp), loss = differentiate(variables.params, warped)
        (of_warp,) = to_params(optax.tree.scale(2 * loss.metrics["bpd_diff"].total, at_warp))
        return optax.tree.add(grads, of_warp), loss

    def update_stats(self, stats: Tree, sums: Tree) -> Tree:
        return stats | {name: times.remembered(stats[name], new) for name, new in sums.items()}

    def _times(self, variables: Variables, context: Context) -> times.Times:
        model, uniforms = self.config.model, context.uniforms
        if not model.antithetic_time_sampling:
            uniforms = jax.vmap(jax.random.uniform)(noise.fold_in(context.keys, _TIME))
        if (masses := self._masses(variables, context.training)) is None:
            return times.Times(uniforms, jnp.ones_like(uniforms))
        return times.draw(uniforms, masses)

    def _masses(self, variables: Variables, training: bool) -> jax.Array | None:
        model = self.config.model
        if training and self._weighting.masses is not None:
            return jnp.asarray(self._weighting.masses)
        if model.importance_sampling == "none" or not (training or model.importance_in_eval):
            return None
        if model.importance_sampling == "adaptive":
            return times.least_variance(variables.stats["loss_by_time"])
        # Before a free shape, whose every move the density would otherwise undo.
        gamma = mean_over_values(self._after_warp(variables.params)(times.edges()).gamma)
        return times.bump(gamma, model.importance_centre, model.importance_deviation)

    def _warped(self, params: Tree, t: jax.Array) -> _Warped:
        """Only `learnable_pinned` moves the times. Its shape is applied here, apart from the rest
        of the schedule, so that `gradient` can train it on another loss."""
        if not self._learns_warp:
            return _Warped(t, jnp.ones_like(t))
        warp = functools.partial(self._gamma.apply, {"params": params["gamma"]}, method="shape")
        return _Warped(*jax.jvp(warp, (t,), (jnp.ones_like(t),)))

    def _loss(
        self,
        variables: Variables,
        batch: Batch,
        context: Context,
        drawn: times.Times,
        warped: _Warped,
    ) -> Loss:
        model, shape = self.config.model, self.source.image_shape
        bound = self.bound(variables, batch, warped.t, *bound_noise(context.keys, shape), context)
        schedule = self._after_warp(variables.params)

        per_dim = 1 / (math.prod(shape) * math.log(2))
        diffusion = per_dim * warped.slope * bound.diffusion
        bits = {
            "bpd_latent": per_dim * bound.latent,
            "bpd_recon": per_dim * bound.reconstruction,
            "bpd_diff": drawn.weight * diffusion,
        }
        variance_0, variance_1 = mean_over_values(schedule(jnp.array([0.0, 1.0])).sigma ** 2)
        share = scored_share(batch)
        metrics = {name: Average(term, share) for name, term in bits.items()}
        metrics["var0"] = Average(jnp.full_like(diffusion, variance_0))
        metrics["var"] = Average(jnp.full_like(diffusion, variance_1))
        gamma = mean_over_values(schedule(bound.t).gamma)
        if context.training and self._is_weighted:
            factor = self._weighting(drawn.t, gamma)
            factor /= 1 if model.importance_weights else drawn.weight
            metrics["weighted_bpd_diff"] = Average(factor * bits["bpd_diff"], share)
        if not context.training:
            density = per_dim * bound.squared_error / 2
            metrics |= _binned_by_time(bound.t, gamma, Average(density, share))
        stats = {}
        if model.importance_sampling == "adaptive":
            stats["loss_by_time"] = times.moments(drawn.t, diffusion)
        return Loss(jnp.sum(jnp.stack(list(bits.values())), axis=0), share, metrics, stats)

    def bound(
        self,
        variables: Variables,
        batch: Batch,
        t: jax.Array,
        eps: jax.Array,
        eps_0: jax.Array,
        context: Context | None = None,
    ) -> Bound:
        """Returns the bound's terms for given noise, and times that `_warped` has moved."""
        model, schedule = self.config.model, self._after_warp(variables.params)
        predict = functools.partial(
            self.predictor, variables, conditioning=batch["conditioning"], context=context
        )
        is_constant = model.gamma_type == "fixed"
        if windows.SCORED in batch:  # Windows that overlap must agree on each pixel's γ.
            require_one_gamma(schedule, "Training on windows, without a data.image_size,")
        return variational_bound(
            noise_denoiser(predict, schedule),
            schedule,
            self._levels,
            batch["images"],
            t,
            eps,
            eps_0,
            model.sm_n_timesteps,
            gamma_0=float(self._gamma.gamma_min) if is_constant else None,
            scored=batch.get(windows.SCORED),
        )

    def density(self, variables: Variables, batch: Batch, timesteps: int) -> Density:
        predict = functools.partial(self.predict_noise, variables, asked=batch)
        masses = self._masses(variables, training=False)
        return Density(self.schedule(variables.params), predict, self._levels, timesteps, masses)

    def describe_density(self, fields: Collection[str]) -> dict[str, Any]:
        return {}

    def schedule(self, params: Tree, method: str | None = None) -> VariancePreserving:
        variables = {"params": params.get("gamma", {})}
        return VariancePreserving(functools.partial(self._gamma.apply, variables, method=method))

    def _after_warp(self, params: Tree) -> VariancePreserving:
        """Returns the schedule, for times that `_warped` has moved."""
        return self.schedule(params, "line" if self._learns_warp else None)

    def describe_evaluation(self) -> dict[str, int]:
        return {"timesteps": self.config.model.sm_n_timesteps}

    def default_sample_steps(self) -> int:
        return self.config.model.sm_n_timesteps or 1000

    def sample_brief(
        self, variables: Variables | None, examples: Split | None, **inputs: Any
    ) -> SampleRequest:
        others = {name: x for name, x in inputs.items() if name not in ("image", "mask")}
        given = sampler.sample_request(self.config, inputs, self.source)
        return super().sample_brief(variables, examples, **others) | given

    def sample(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        schedule, shape = self.schedule(variables.params), self.source.image_shape
        z_1 = sampler.starting_noise(noise.fold_in(keys, _PRIOR), shape, asked)
        times = self._sampler.times(schedule, steps)
        denoiser, run = self.denoiser(variables, {}), self._sampler.run
        if "mask" in asked:
            given, is_open = jnp.nan_to_num(asked["image"]), sampler.is_white(asked["mask"])
            denoiser = guidance.inpainting(denoiser, schedule, self._levels.values(given), is_open)
            run = guidance.resampling(run, self.config.sample.resample)
        z_0 = run(denoiser, schedule, times, z_1, noise.fold_in(keys, _SAMPLER))

        start = schedule(jnp.zeros(()))
        y = z_0 / start.alpha
        if self.config.model.sample_softmax:
            gamma_0 = jnp.broadcast_to(start.gamma, y.shape)
            levels = jax.vmap(self._levels.draw)(noise.fold_in(keys, _DECODER), y, gamma_0)
        else:
            levels = self._levels.most_likely(y)
        levels = jnp.where(is_open, levels, given) if "mask" in asked else levels
        return levels.astype(self.example_spec()["images"].dtype)

    def standardised(self, stats: Tree, asked: Columns) -> Columns:
        return {n: x.astype(np.float32) if x.dtype == float else x for n, x in asked.items()}

    def invert(self, variables: Variables, keys: jax.Array, steps: int, **asked: Any) -> jax.Array:
        """Returns the noise from which `sample` draws the examples that are `given`."""
        schedule = self.schedule(variables.params)
        z_0 = schedule(jnp.zeros(())).alpha * self._levels.values(asked["given"])
        model = (self._sampler.run, self.denoiser(variables, {}), schedule)
        return samplers.invert(*model, self._sampler.times(schedule, steps), z_0, keys)

    def to_user(self, samples: Any) -> Any:
        layout = self.source.layout
        return samples if layout.is_picture else layout.to_user(samples)

    def conditions_for(self, variables: Variables, conditioning: Any) -> Batch:
        if conditioning is None:
            return {}
        return {"conditioning": jnp.asarray(conditioning, jnp.float32).ravel()}

    def predict_noise(
        self, variables: Variables, z: jax.Array, gamma: jax.Array, asked: Batch
    ) -> jax.Array:
        conditioning = jnp.broadcast_to(asked.get("conditioning", jnp.zeros(())), z.shape[:1])
        return self.predictor(variables, z, gamma, conditioning)

    def denoiser(self, variables: Variables, asked: Batch) -> Denoiser:
        predict = functools.partial(self.predict_noise, variables, asked=asked)
        return noise_denoiser(predict, self.schedule(variables.params))

    def curves(self, variables: Variables, metrics: Mapping[str, np.ndarray]) -> dict[str, Curve]:
        seen = np.isfinite(metrics["gamma_by_time"])
        by_gamma = metrics["gamma_by_time"][seen], metrics["density_by_time"][seen]
        gammas = self._gamma_curves(variables.params)
        curves = {
            "gamma": Curve(_CURVE_TIMES, gammas.mean(axis=1), "t", "γ(t)"),
            "loss_by_gamma": Curve(*by_gamma, "γ", "bits/dim per unit of γ"),
        }
        if gammas.shape[1] > 1:
            curves["gamma_spread"] = Curve(_CURVE_TIMES, gammas.std(axis=1), "t", "deviation of γ")
        return curves

    def _gamma_curves(self, params: Tree) -> np.ndarray:
        """Returns [times, schedules], with one schedule unless the values have their own."""
        gamma = self._compiled_gamma(params.get("gamma", {}), _CURVE_TIMES)
        return np.asarray(gamma).reshape(len(_CURVE_TIMES), -1)

    @functools.cached_property
    def _compiled_gamma(self) -> Any:
        return jax.jit(lambda gamma, t: self.schedule({"gamma": gamma})(t).gamma)


def _gamma_range(model: ConfigDict) -> dict[str, float]:
    """Returns `gamma_min` and `gamma_max`. Noise that hid the last levels would waste bits."""
    least, excess = model.gamma_min, model.vocab_size / _USUAL_LEVELS
    if least == _GAMMA_MIN and excess > 1 and not model.gamma_min_as_given:
        least -= 2 * math.log(excess)
    return {"gamma_min": least, "gamma_max": model.gamma_max}


def _check(model: ConfigDict, source: Source) -> None:
    if source.input_layout:
        raise UserError("task=variational isn't for pairs. Use --config=pairs.")
    if not source.levels:
        raise UserError(
            "task=variational is for whole numbers from 0. If the data are such, say how many in "
            "data.levels. For other measurements, use task=denoising."
        )
    if not model.importance_weights and model.time_density:
        raise UserError(
            "model.time_density says how much each time counts in training, so it needs "
            "--config.model.importance_weights=True."
        )
    if model.gamma_min >= model.gamma_max:
        raise UserError(
            f"model.gamma_min ({model.gamma_min}) must be below model.gamma_max "
            f"({model.gamma_max})."
        )
    if model.vocab_size != source.levels:
        mismatch = (
            f"model.vocab_size is {model.vocab_size}, but the data has {source.levels} levels. "
            f"Set --config.model.vocab_size={source.levels}."
        )
        if model.vocab_size < source.levels:
            raise UserError(mismatch)
        log.warning(mismatch)


def _binned_by_time(t: jax.Array, gamma: jax.Array, density: Average) -> dict[str, Average]:
    """Returns γ and ½‖ε − ε̂‖², whose integral over γ is the diffusion term, in bins of t."""
    member = times.in_bins(t, _TIME_BINS)
    return {
        "gamma_by_time": Average(member * gamma[:, None], member),
        "density_by_time": Average(*(member * jnp.reshape(x, (-1, 1)) for x in density)),
    }
