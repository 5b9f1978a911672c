"""Variational Diffusion Models (Kingma, Salimans, Poole, Ho 2021): likelihood in bits/dim."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from vdm import images, plugins
from vdm.config.keys import Key
from vdm.data.source import Source
from vdm.diffusion import noise
from vdm.diffusion.bound import Bound, variational_bound
from vdm.diffusion.gamma import GAMMAS
from vdm.diffusion.levels import Levels
from vdm.diffusion.samplers import SAMPLERS
from vdm.diffusion.schedules import VariancePreserving, noise_denoiser
from vdm.errors import UserError
from vdm.logs import log
from vdm.nets.unet import UNet, norm_groups
from vdm.tasks.task import Average, Batch, Context, Loss, Task, Tree, Variables

_NETWORKS = {"unet": UNet}
_TIME_BINS = 16
# The uses of an example's key.
_TIME, _EPS, _EPS_0, _DROPOUT, _PRIOR, _SAMPLER, _DECODER = range(7)

_KEYS = {
    "model_type": Key("model_vdm", "As in google-research/vdm.", choices=("model_vdm",)),
    "model.vocab_size": Key(256, "Levels that a value can take.", at_least=2, at_most=65536),
    "model.sm_n_timesteps": Key(0, "T, the number of steps. 0 is continuous time.", at_least=0),
    "model.antithetic_time_sampling": Key(True, "Spread a batch's times evenly over [0, 1]."),
    "model.gamma_type": Key(
        "learnable_scalar",
        "The schedule: `fixed`, `learnable_scalar`, `learnable_nnet`, or your own.",
        is_part=True,
    ),
    "model.gamma_args": Key({}, "Arguments for the schedule."),
    "model.gamma_min": Key(-13.3, "γ(0) at the start, where γ = log(σ²/α²)."),
    "model.gamma_max": Key(5.0, "γ(1) at the start."),
    "model.network": Key("unet", "The network: `unet`, or your own.", is_part=True),
    "model.network_args": Key({}, "Arguments for your own network."),
    "model.sm_n_embd": Key(128, "The network's width: an even number, and not 32.", at_least=4),
    "model.sm_n_layer": Key(32, "Blocks on the way down. The way up has one more.", at_least=0),
    "model.sm_pdrop": Key(0.1, "The dropout rate.", at_least=0, below=1),
    "model.with_attention": Key(False, "Attention after every block, not only in the middle."),
    "model.with_fourier_features": Key(True, "Append sines and cosines of z to the input."),
    "model.fourier_frequencies": Key(
        (64.0, 128.0),
        "Their cycles per unit of z. The default is a quarter and a half of 256 levels.",
        above=0,
    ),
    "model.matmul_precision": Key(
        "default",
        "Precision of the network's float32 products. `default` is bfloat16 on a TPU and TF32 on "
        "a recent GPU. The schedule always uses `highest`.",
        choices=("default", "high", "highest"),
    ),
    "model.sample_softmax": Key(
        False,
        "End sampling with a draw from the decoder, in place of its most likely level.",
        changes_weights=False,
    ),
    "sample.sampler": Key(
        "ancestral", "The sampler: `ancestral`, or your own.", changes_weights=False, is_part=True
    ),
    "sample.sampler_args": Key({}, "Arguments for the sampler.", changes_weights=False),
}


class VariationalTask(Task):
    keys = _KEYS
    loss_name = "bpd"

    def __init__(self, config: ConfigDict, source: Source) -> None:
        super().__init__(config, source)
        model = config.model
        _check(model, source)
        self._levels = Levels(model.vocab_size)
        self._gamma = _build_gamma(model)
        self._network = _build_network(model, remat=False, dtype=jnp.float32)
        dtype = jnp.dtype(config.training.precision)
        self._in_training = {remat: _build_network(model, remat, dtype) for remat in (False, True)}
        self._sampler = plugins.bind(
            plugins.find("sample.sampler", config.sample.sampler, SAMPLERS),
            "sample.sampler_args",
            config.sample.sampler_args.to_dict(),
        )

    def example_spec(self) -> dict[str, jax.ShapeDtypeStruct]:
        dtype = np.min_scalar_type(self._levels.count - 1)
        return {
            "images": jax.ShapeDtypeStruct(self.source.image_shape, dtype),
            "conditioning": jax.ShapeDtypeStruct((), np.float32),
        }

    def init(self, key: jax.Array) -> Variables:
        network_key, gamma_key = jax.random.split(key)
        z, scalar = jnp.zeros((1, *self.source.image_shape)), jnp.zeros(1)
        inputs = (z, scalar, scalar, False)
        parts = {
            "score_model": self._init_part("network", self._network, network_key, *inputs),
            "gamma": self._init_part("gamma_type", self._gamma, gamma_key, scalar),
        }
        return Variables({name: params for name, params in parts.items() if params})

    def _init_part(self, config_key: str, module: nn.Module, *arguments: Any) -> Tree:
        """The module's parameters. This is its first call, where a user's mistakes show."""
        name = self.config.model[config_key]
        try:
            variables = dict(module.init(*arguments))
        except Exception as error:
            if plugins.is_user_code(name):
                raise plugins.failure_in(plugins.split(name)[0], error) from error
            raise
        params = variables.pop("params", {})
        if variables:
            raise UserError(f"{name} has {', '.join(variables)}, but only params can be trained.")
        return params

    def prepare(self, variables: Variables, train: Any) -> Variables:
        _, gamma = self._gamma_curve(variables.params)
        if not (np.isfinite(gamma).all() and (np.diff(gamma) >= 0).all() and gamma[0] < gamma[-1]):
            raise UserError(
                f"The schedule {self.config.model.gamma_type} must give a finite γ that rises "
                f"with t, since γ = log(σ²/α²). It goes from {gamma[0]:.3g} at t = 0 by "
                f"{gamma[len(gamma) // 2]:.3g} to {gamma[-1]:.3g} at t = 1."
            )
        return variables

    def loss(self, variables: Variables, batch: Batch, context: Context) -> Loss:
        keys, shape = context.keys, self.source.image_shape
        t = context.uniforms
        if not self.config.model.antithetic_time_sampling:
            t = jax.vmap(jax.random.uniform)(noise.fold_in(keys, _TIME))
        eps, eps_0 = (noise.normal(noise.fold_in(keys, use), shape) for use in (_EPS, _EPS_0))
        bound = self.bound(variables.params, batch, t, eps, eps_0, context)

        dimensions = math.prod(shape)
        nats = {"latent": bound.latent, "recon": bound.reconstruction, "diff": bound.diffusion}
        bits = {f"bpd_{name}": term / (dimensions * math.log(2)) for name, term in nats.items()}
        variance_0, variance_1 = self.schedule(variables.params)(jnp.array([0.0, 1.0])).sigma ** 2
        metrics = {name: Average(term) for name, term in bits.items()}
        metrics["var0"] = Average(jnp.full_like(t, variance_0))
        metrics["var"] = Average(jnp.full_like(t, variance_1))
        if not context.training:
            metrics |= self._binned_by_time(variables.params, bound)
        return Loss(jnp.sum(jnp.stack(list(bits.values())), axis=0), metrics=metrics)

    def bound(
        self,
        params: Tree,
        batch: Batch,
        t: jax.Array,
        eps: jax.Array,
        eps_0: jax.Array,
        context: Context | None = None,
    ) -> Bound:
        """The bound's terms for given times and noise."""
        schedule = self.schedule(params)
        predict = functools.partial(
            self.predict_noise, params, conditioning=batch["conditioning"], context=context
        )
        denoiser = noise_denoiser(predict, schedule)
        timesteps = self.config.model.sm_n_timesteps
        return variational_bound(
            denoiser, schedule, self._levels, batch["images"], t, eps, eps_0, timesteps
        )

    def schedule(self, params: Tree) -> VariancePreserving:
        variables = {"params": params.get("gamma", {})}
        return VariancePreserving(functools.partial(self._gamma.apply, variables))

    def predict_noise(
        self,
        params: Tree,
        z: jax.Array,
        gamma: jax.Array,
        conditioning: jax.Array,
        context: Context | None = None,
    ) -> jax.Array:
        variables = {"params": params.get("score_model", {})}
        with jax.default_matmul_precision(self.config.model.matmul_precision):
            if context is None or not context.training:
                return self._network.apply(variables, z, gamma, conditioning, False)
            network = self._in_training[context.remat]

            # One example at a time, so that any network's dropout draws from that example's key.
            def one_example(key: jax.Array, *inputs: jax.Array) -> jax.Array:
                batch_of_one = (value[None] for value in inputs)
                return network.apply(variables, *batch_of_one, True, rngs={"dropout": key})[0]

            keys = noise.fold_in(context.keys, _DROPOUT)
            return jax.vmap(one_example)(keys, z, gamma, conditioning).astype(z.dtype)

    def describe_evaluation(self) -> dict[str, int]:
        return {"timesteps": self.config.model.sm_n_timesteps}

    def default_sample_steps(self) -> int:
        return self.config.model.sm_n_timesteps or 1000

    def sample(self, variables: Variables, keys: jax.Array, steps: int) -> jax.Array:
        schedule = self.schedule(variables.params)
        unaugmented = jnp.zeros(len(keys))
        predict = functools.partial(self.predict_noise, variables.params, conditioning=unaugmented)
        z_1 = noise.normal(noise.fold_in(keys, _PRIOR), self.source.image_shape)
        times = jnp.linspace(1, 0, steps + 1)
        z_0 = self._sampler(
            noise_denoiser(predict, schedule), schedule, times, z_1, noise.fold_in(keys, _SAMPLER)
        )

        start = schedule(jnp.zeros(()))
        y = z_0 / start.alpha
        if self.config.model.sample_softmax:
            draw = jax.vmap(self._levels.draw, (0, 0, None))
            levels = draw(noise.fold_in(keys, _DECODER), y, start.gamma)
        else:
            levels = self._levels.most_likely(y)
        return levels.astype(self.example_spec()["images"].dtype)

    def figures(
        self, variables: Variables, metrics: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        t, gamma = self._gamma_curve(variables.params)
        seen = np.isfinite(metrics["gamma_by_time"])
        by_gamma = metrics["gamma_by_time"][seen], metrics["density_by_time"][seen]
        return {
            "gamma": images.line_plot(t, gamma, "t", "γ(t)", "-"),
            "loss_by_gamma": images.line_plot(*by_gamma, "γ", "bits/dim per unit of γ", "o-"),
        }

    def _binned_by_time(self, params: Tree, bound: Bound) -> dict[str, Average]:
        """γ and ½‖ε − ε̂‖², whose integral over γ is the diffusion term, in bins of t."""
        bins = jnp.minimum(bound.t * _TIME_BINS, _TIME_BINS - 1).astype(int)
        member = jax.nn.one_hot(bins, _TIME_BINS)
        gamma = self.schedule(params)(bound.t).gamma
        density = bound.squared_error / (2 * math.prod(self.source.image_shape) * math.log(2))
        return {
            "gamma_by_time": Average(member * gamma[:, None], member),
            "density_by_time": Average(member * density[:, None], member),
        }

    def _gamma_curve(self, params: Tree) -> tuple[np.ndarray, np.ndarray]:
        t = np.linspace(0, 1, 101, dtype=np.float32)
        return t, np.asarray(self._compiled_gamma(params.get("gamma", {}), t))

    @functools.cached_property
    def _compiled_gamma(self) -> Any:
        return jax.jit(lambda gamma, t: self.schedule({"gamma": gamma})(t).gamma)


def _check(model: ConfigDict, source: Source) -> None:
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
    if model.network == "unet":
        if model.network_args:
            raise UserError("model.network_args is for your own network. Set the model.sm_ keys.")
        if model.sm_n_embd % 2:
            raise UserError(f"model.sm_n_embd must be even, not {model.sm_n_embd}.")
        if norm_groups(model.sm_n_embd) == model.sm_n_embd:
            log.warning(
                "At model.sm_n_embd=32 each group of the norm is one channel, which erases γ and "
                "the conditioning: the network can't see the noise level. Use another width."
            )


def _build_gamma(model: ConfigDict) -> Any:
    return _build_module(
        model,
        "gamma_type",
        "gamma_args",
        GAMMAS,
        gamma_min=model.gamma_min,
        gamma_max=model.gamma_max,
    )


def _build_network(model: ConfigDict, remat: bool, dtype: Any) -> Any:
    return _build_module(
        model,
        "network",
        "network_args",
        _NETWORKS,
        width=model.sm_n_embd,
        depth=model.sm_n_layer,
        gamma_min=model.gamma_min,
        gamma_max=model.gamma_max,
        dropout=model.sm_pdrop,
        fourier_frequencies=model.fourier_frequencies if model.with_fourier_features else (),
        attention_everywhere=model.with_attention,
        remat=remat,
        dtype=dtype,
    )


def _build_module(
    model: ConfigDict, key: str, args_key: str, ours: Mapping[str, Any], **settings: Any
) -> Any:
    part = plugins.find(f"model.{key}", model[key], ours)
    if not (isinstance(part, type) and issubclass(part, nn.Module)):
        raise UserError(f"model.{key} is {model[key]}, which is not a flax.linen.Module class.")
    return plugins.build(part, f"model.{args_key}", model[args_key].to_dict(), **settings)
