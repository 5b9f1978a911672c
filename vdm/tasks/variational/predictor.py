"""From z and γ to ε̂: the network, within the parts that are known in closed form."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.keys import OWN, Key, checked
from vdm.diffusion import noise, spectrum
from vdm.diffusion.bound import VdmLevels
from vdm.diffusion.schedules import mean_over_values
from vdm.errors import UserError
from vdm.io.logs import log
from vdm.nets.axial import PARITIES, AxialNet
from vdm.nets.gated import GatedNet
from vdm.nets.layers import with_fourier_features
from vdm.nets.linear_start import LinearGuess, LinearStart
from vdm.nets.unet import UNet
from vdm.tasks.common import modules
from vdm.tasks.task import Context, Tree, Variables

_NETWORKS = {"unet": UNet, "gated": GatedNet, "axial": AxialNet}
_UNET_KEYS = {
    "model.with_attention": Key(
        False, "The U-Net has attention after every block, and not only in the middle."
    ),
    "model.sm_norm_groups": Key(
        0,
        "The most groups in each of the U-Net's norms. 0 is 32, or 16 at width 32. It is filled in "
        "for weights that were trained with 32 groups at that width.",
        at_least=0,
        is_filled=True,
    ),
}
_AXIAL_KEYS = {
    "model.expansion": Key(
        1, "The product in a block of `axial` is this many times as wide as the rest.", at_least=1
    ),
    "model.guesses": Key(
        1,
        "How often `axial` guesses the noise, at even depths. Its later blocks see how far "
        "`model.level_grid` moves each guess.",
        at_least=1,
    ),
    "model.line_codes": Key(
        True, "`axial` looks along whole rows and columns, for the stripes that resizing leaves."
    ),
}
NETWORK_KEYS = {
    "model.network": Key(
        "unet",
        "The network: `unet`, `gated`, `axial`, or your own.",
        is_part=True,
        parts={"unet": _UNET_KEYS, "gated": {}, "axial": _AXIAL_KEYS, OWN: _UNET_KEYS},
    ),
    "model.network_args": Key(
        {},
        "Further arguments for the network. `unet` takes none, `gated` takes `kernels` and "
        "`code_size`, and `axial` also `line_size` and `line_hidden`.",
    ),
    "model.sm_n_embd": Key(
        128,
        "The network's width. It is even for `unet`, and a multiple of 4 for `axial`.",
        at_least=4,
    ),
    "model.sm_n_layer": Key(
        32, "The number of the network's blocks. For `unet`, those on its way down.", at_least=0
    ),
    "model.sm_pdrop": Key(0.1, "The network's dropout rate.", at_least=0, below=1),
    "model.with_fourier_features": Key(
        True, "Append sines and cosines of z to the network's input."
    ),
    "model.fourier_frequencies": Key(
        (64.0, 128.0),
        "The frequencies of the Fourier features, in cycles per unit of z. The default is a "
        "quarter and a half of 256 levels.",
        above=0,
    ),
    "model.matmul_precision": Key(
        "default",
        "The precision of the network's float32 products. `default` is bfloat16 on a TPU and TF32 "
        "on a recent GPU. The schedule always uses `highest`.",
        choices=("default", "high", "highest"),
    ),
    "model.prediction": Key(
        "eps", "What the network predicts: the noise ε, or v = α·ε − σ·x.", choices=("eps", "v")
    ),
    "model.linear_start": Key(
        False, "The network corrects the best linear guess, which is fitted to the training data."
    ),
    "model.level_grid": Key(
        False,
        "The network also gives its guess a variance, and x̂ is the mean of the data's levels "
        "under that normal density.",
    ),
}
# A network that declares one of these fields is given that key's value.
_FIELDS = {
    "width": "sm_n_embd",
    "depth": "sm_n_layer",
    "dropout": "sm_pdrop",
    "attention_everywhere": "with_attention",
    "most_groups": "sm_norm_groups",
}


class Predictor:
    """Predicts the noise in z, with the network and the closed-form parts around it.

    It never sees the clean image, so whatever it does, the loss is a bound. Where each value has
    its own γ, the network and the linear start are told their mean, which says the time as well.
    A network with `takes_each_gamma` is given them all, in the image's shape.
    """

    def __init__(
        self,
        config: ConfigDict,
        image_shape: tuple[int, ...],
        ends: dict[str, float],
        dropout_use: int,
    ) -> None:
        """`ends` has `gamma_min` and `gamma_max`. `dropout_use` is folded into an example's key for
        its dropout."""
        self._model = model = config.model
        _check(model, image_shape)
        self._shape, self._ends, self._dropout_use = tuple(image_shape), ends, dropout_use
        self._levels = VdmLevels(model.vocab_size)
        self._linear: Any = LinearStart(ends["gamma_min"], ends["gamma_max"])
        self._is_ours = model.network in _NETWORKS
        wants_parts = model.linear_start or model.level_grid
        # Then the network is given z alone and returns its prediction, as in google-research/vdm.
        self.is_bare = model.network != "gated" and not (wants_parts and _has_outputs(model))
        if wants_parts and self.is_bare:
            log.warning(
                f"{model.network} has no field named outputs, so it runs without "
                "model.linear_start and model.level_grid."
            )
        self.has_start = model.linear_start and not self.is_bare
        self.has_grid = model.level_grid and not self.is_bare
        # That network also returns a change of the whitened image, and sees the levels.
        self._is_axial = model.network == "axial"
        self._outputs = image_shape[-1] * (1 + self.has_grid + self._is_axial)
        self._frequencies = model.fourier_frequencies if model.with_fourier_features else ()
        self.network = self._build(remat=False, dtype=jnp.float32)
        self._in_float64 = self._build(remat=False, dtype=jnp.float64)  # For compressing.
        dtype = jnp.dtype(config.training.precision)
        self._in_training = {remat: self._build(remat, dtype) for remat in (False, True)}

    def init(self, key: jax.Array) -> Variables:
        z, scalar = jnp.zeros((1, *self._shape)), jnp.zeros(1)
        params, stats = {}, {}
        if self.has_start:
            stats["spectrum"] = spectrum.flat(self._shape)
            own = self._linear.init(
                jax.random.fold_in(key, 1), _planes(z), scalar, stats["spectrum"]
            )
            params["linear_start"] = own["params"]
        start = self._start(Variables(params, stats=stats), z, scalar)
        inputs, conditioning = self._inputs(z, scalar, scalar, start)
        gamma = self._gamma_for_network(scalar, z)
        arguments = (key, inputs, gamma, conditioning, None if self._is_ours else False)
        revising = self._revising(Variables(params, stats=stats), z, scalar, start)
        params["score_model"] = modules.initial_params(
            self._model.network, self.network, *arguments, *revising.values()
        )
        return Variables(params, stats=stats)

    def fitted(self, train: Any) -> Tree:
        """Returns the data's spectrum, fitted to training examples that are evenly spaced."""
        if not self.has_start:
            return {}

        def batches() -> Iterator[np.ndarray]:
            for some in spectrum.rows_to_fit(len(train), self._shape):
                yield np.asarray(self._levels.values(train[some]["images"]))

        return {"spectrum": spectrum.fit(batches)}

    def __call__(
        self,
        variables: Variables,
        z: jax.Array,
        gamma: jax.Array,
        conditioning: jax.Array,
        context: Context | None = None,
    ) -> jax.Array:
        start = self._start(variables, z, gamma)
        inputs, conditioning = self._inputs(z, gamma, conditioning, start)
        revising = self._revising(variables, z, gamma, start)
        with jax.default_matmul_precision(self._model.matmul_precision):
            network = self._bound_network(variables.params.get("score_model", {}), context)
            output = network(inputs, self._gamma_for_network(gamma, z), conditioning, **revising)
        if output.shape != (wanted := (*z.shape[:-1], self._outputs)):
            raise UserError(f"The network returned shape {output.shape}, but must return {wanted}.")
        if self.is_bare and self._model.prediction == "eps":
            return output
        planes, output, change = _planes(z), _planes(output), None
        if self._is_axial:
            change, output = jnp.split(output, [z.shape[-1]], axis=1)
        correction, log_odds = jnp.split(output, [z.shape[-1]], axis=1)
        eps = self._corrected(variables, planes, gamma, start, correction, change)
        if self.has_grid:
            eps = self._on_grid(planes, gamma, eps, jax.nn.sigmoid(2 * log_odds + 2))
        return _channels_last(optimization_barrier(eps))

    def _revising(
        self, variables: Variables, z: jax.Array, gamma: jax.Array, start: LinearGuess | None
    ) -> dict[str, Callable[[jax.Array], jax.Array]]:
        """Returns the argument that tells `axial` how far the levels move an early guess."""

        def revise(guess: jax.Array) -> jax.Array:
            planes, (correction, log_odds) = _planes(z), jnp.split(guess, 2, axis=1)
            eps = self._corrected(variables, planes, gamma, start, correction)
            return 2 * (eps - self._on_grid(planes, gamma, eps, jax.nn.sigmoid(2 * log_odds + 2)))

        return {"revise": revise} if self._is_axial and self.has_grid else {}

    def _gamma_for_network(self, gamma: jax.Array, z: jax.Array) -> jax.Array:
        if not getattr(self.network, "takes_each_gamma", False):
            return mean_over_values(gamma)
        return jnp.broadcast_to(jnp.expand_dims(gamma, range(gamma.ndim, z.ndim)), z.shape)

    def _start(self, variables: Variables, z: jax.Array, gamma: jax.Array) -> LinearGuess | None:
        if not self.has_start:
            return None
        if z.shape[1:] != self._shape:
            raise UserError(f"The linear start was fitted to {self._shape}, not {z.shape[1:]}.")
        y = _planes(z) / _alpha(gamma)
        own = {"params": variables.params["linear_start"]}
        return self._linear.apply(own, y, mean_over_values(gamma), variables.stats["spectrum"])

    def _inputs(
        self, z: jax.Array, gamma: jax.Array, conditioning: jax.Array, start: LinearGuess | None
    ) -> tuple[jax.Array, jax.Array]:
        if self.is_bare:
            return z, conditioning
        inputs = with_fourier_features(z, self._frequencies)
        if start is None:
            return inputs, conditioning
        inputs = jnp.concatenate([start.features, _planes(inputs)[:, z.shape[-1] :]], axis=1)
        if self._is_axial and self.has_grid:
            pull = self._on_grid(_planes(z), gamma, 0.0, 1.0)
            inputs = jnp.concatenate([inputs, -2 * pull], axis=1)
        if self._is_ours:
            conditioning = jnp.column_stack([conditioning, start.summary])
        return _channels_last(inputs), conditioning

    def _corrected(
        self,
        variables: Variables,
        z: jax.Array,
        gamma: jax.Array,
        start: LinearGuess | None,
        correction: jax.Array,
        change: jax.Array | None = None,
    ) -> jax.Array:
        """Returns ε̂ from the network's correction, and from its change to the whitened image. All
        are planes."""
        alpha, is_v = _alpha(gamma), self._model.prediction == "v"
        if start is None:
            return _alpha(-gamma) * z + (alpha if is_v else 1) * correction
        eps = start.eps + (alpha if is_v else start.room) * correction
        if change is not None:
            eps += spectrum.dct(start.response * spectrum.dct(change), inverse=True)
        return spectrum.mix_channels(eps, variables.stats["spectrum"]["colours"].T)

    def _on_grid(
        self, z: jax.Array, gamma: jax.Array, eps: jax.Array | float, doubt: jax.Array | float
    ) -> jax.Array:
        """Returns ε̂ after x̂ is drawn to the levels. Before that, ε̂ has the variance `doubt`."""
        y, deviation = z / _alpha(gamma), _alpha(-gamma) / _alpha(gamma)
        mean = self._levels.posterior_mean(y - deviation * eps, deviation**2 * doubt)
        return (y - mean) / deviation

    def _bound_network(self, params: Tree, context: Context | None) -> Callable[..., jax.Array]:
        variables = {"params": params}
        if context is None or not context.training:
            last = None if self._is_ours else False
            plain = self._in_float64 if jax.enable_x64.value else self.network
            return lambda *inputs, **more: plain.apply(variables, *inputs, last, **more)
        network = self._in_training[context.remat]
        keys = noise.fold_in(context.keys, self._dropout_use)
        if self._is_ours:
            return lambda *inputs, **more: network.apply(variables, *inputs, keys, **more)

        # One example at a time, so that any network's dropout draws from that example's key.
        def one_example(key: jax.Array, *inputs: jax.Array) -> jax.Array:
            batch_of_one = (value[None] for value in inputs)
            output = network.apply(variables, *batch_of_one, True, rngs={"dropout": key})
            return output[0].astype(inputs[0].dtype)

        return lambda *inputs: jax.vmap(one_example)(keys, *inputs)

    def _build(self, remat: bool, dtype: Any) -> Any:
        model = self._model
        fields = {field: model[key] for field, key in _FIELDS.items() if key in model}
        fields |= self._ends | {"remat": remat, "dtype": dtype}
        fields["fourier_frequencies"] = self._frequencies if self.is_bare else ()
        # The U-Net's own sum with z suits ε alone.
        if not self.is_bare or (self._is_ours and model.prediction == "v"):
            fields["outputs"] = self._outputs
        if self._is_axial:
            fields["channels"] = self._shape[-1]
            fields |= {name: model[name] for name in ("expansion", "guesses", "line_codes")}
        return modules.build(model, "network", "network_args", _NETWORKS, **fields)


def _check(model: ConfigDict, image_shape: tuple[int, ...]) -> None:
    is_plain = model.prediction == "eps" and not (model.linear_start or model.level_grid)
    if len(image_shape) != 3 and (model.network in ("gated", "axial") or not is_plain):
        raise UserError(
            "For series and volumes, use model.network=unet with model.prediction=eps, and neither "
            "model.linear_start nor model.level_grid."
        )
    if model.network == "axial" and not model.linear_start:
        raise UserError(
            "model.network=axial refines the linear start. Set model.linear_start too, or choose "
            "model.network=gated."
        )
    if model.network == "axial" and model.sm_n_embd % PARITIES:
        raise UserError(
            f"model.sm_n_embd is {model.sm_n_embd}, but `axial` needs a multiple of {PARITIES}."
        )
    if model.network in ("gated", "axial"):
        for name, value in model.network_args.items():
            checked(f"model.network_args.{name}", Key(1, "", at_least=1), value)
    if model.network == "axial" and model.guesses > 1 and not model.level_grid:
        log.warning("Without model.level_grid nothing revises a guess, so model.guesses is as 1.")
    if model.network == "unet":
        if model.network_args:
            raise UserError("model.network_args is for your own network. Set the model.sm_ keys.")
        if model.sm_n_embd % 2:
            raise UserError(f"model.sm_n_embd must be even, not {model.sm_n_embd}.")
        if model.sm_norm_groups == model.sm_n_embd:
            log.warning(
                "These weights have one channel in each group of their norms, which hides the "
                "noise level from the network. A run that starts afresh gets sound groups."
            )


def _has_outputs(model: ConfigDict) -> bool:
    network = plugins.find("model.network", model.network, _NETWORKS)
    return callable(network) and "outputs" in inspect.signature(network).parameters


def _alpha(gamma: jax.Array) -> jax.Array:
    """Returns α in a shape that broadcasts over planes."""
    alpha = optimization_barrier(jnp.sqrt(jax.nn.sigmoid(-gamma)))
    return alpha[:, None, None, None] if gamma.ndim == 1 else jnp.moveaxis(alpha, -1, 1)


def _planes(images: jax.Array) -> jax.Array:
    return optimization_barrier(jnp.moveaxis(images, -1, 1))


def _channels_last(planes: jax.Array) -> jax.Array:
    return jnp.moveaxis(planes, 1, -1)
