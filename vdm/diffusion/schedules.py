"""A schedule gives α, σ and γ for a time; a denoiser gives x̂ and ε̂ for a noisy z."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from vdm.errors import UserError

# A σ/α above this is handled as if α were 0.
NEARLY_PURE_NOISE = 1000.0
_HALVINGS = 48


class NoiseLevel(NamedTuple):
    """α, σ and γ = log(σ²/α²) of z = α·x + σ·ε, in the times' shape (Kingma et al. 2021).

    `level.against(x)` reshapes [n] levels so that they broadcast over examples of [n, …].
    """

    alpha: jax.Array
    sigma: jax.Array
    gamma: jax.Array

    def against(self, examples: jax.Array) -> "NoiseLevel":
        """Returns one level per example, shaped to broadcast over each example's values."""
        axes = tuple(range(self.gamma.ndim, examples.ndim))
        return NoiseLevel(*(jnp.expand_dims(value, axes) for value in self))


class Prediction(NamedTuple):
    """A denoiser's x̂ and ε̂, each in z's shape [n, …], with z = α·x̂ + σ·ε̂ (Kingma et al. 2021)."""

    x: jax.Array
    eps: jax.Array


class Schedule(Protocol):
    """Maps times of any shape […] to the `NoiseLevel` of z = α·x + σ·ε (Kingma et al. 2021).

    The data is at t = 0, and the noise at t = 1.
    """

    @property
    def steps(self) -> int:
        """T, if a network knows only the times k/T, and otherwise 0."""

    def __call__(self, t: jax.Array) -> NoiseLevel:
        """Returns the level at each time, of any shape."""

    def gamma_slope(self, t: jax.Array) -> jax.Array:
        """Returns dγ/dt."""


class Denoiser(Protocol):
    """Maps z of [n, …] and t of [] or [n] to a `Prediction`, whose best x̂ = E[x | z].

    Guidance wraps a denoiser, and a sampler calls one (Karras et al. 2022).
    """

    def __call__(self, z: jax.Array, t: jax.Array, /) -> Prediction: ...


@dataclasses.dataclass(frozen=True)
class VariancePreserving:
    """The schedule α² = sigmoid(−γ) and σ² = sigmoid(γ) (Kingma et al. 2021).

    `gamma` maps [n] times to [n] values that rise, as a trained model's `gamma` does.
    """

    gamma: Callable[[jax.Array], jax.Array]
    steps: ClassVar[int] = 0

    def __call__(self, t: jax.Array) -> NoiseLevel:
        gamma = self._gamma(jnp.asarray(t, float))
        return NoiseLevel(jnp.sqrt(jax.nn.sigmoid(-gamma)), jnp.sqrt(jax.nn.sigmoid(gamma)), gamma)

    def gamma_slope(self, t: jax.Array) -> jax.Array:
        return jax.jvp(self._gamma, (t,), (jnp.ones_like(t),))[1]

    def _gamma(self, t: jax.Array) -> jax.Array:
        # An accelerator's default product rounds to bfloat16, which would move γ by up to 0.06.
        with jax.default_matmul_precision("highest"):
            return self.gamma(t.ravel()).reshape(t.shape)


def time_of(schedule: Schedule, gamma: jax.Array) -> jax.Array:
    """Returns the t in (0, 1] whose γ is nearest, by bisection."""

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = ends
        middle = (low + high) / 2
        is_early = schedule(middle).gamma < gamma
        return jnp.where(is_early, middle, low), jnp.where(is_early, high, middle)

    return jax.lax.fori_loop(0, _HALVINGS, halve, (jnp.zeros_like(gamma), jnp.ones_like(gamma)))[1]


def differentiable_time_of(schedule: Schedule, gamma: jax.Array) -> jax.Array:
    """Returns `time_of` with its derivative, 1/γ′, which a bisection doesn't have."""
    t, finite = time_of(schedule, jax.lax.stop_gradient(gamma)), jnp.nan_to_num(gamma)
    rate = jnp.nan_to_num(1 / schedule.gamma_slope(t), posinf=0, neginf=0)
    return t + rate * (finite - jax.lax.stop_gradient(finite))


def noise_denoiser(
    predict_noise: Callable[[jax.Array, jax.Array], jax.Array], schedule: Schedule
) -> Denoiser:
    """Returns the denoiser x̂ = (z − σ·ε̂)/α (Ho et al. 2020).

    `predict_noise` maps z of [n, …] and γ of [n] to ε̂, as a trained model's `predict_noise` does.
    """

    def denoise(z: jax.Array, t: jax.Array) -> Prediction:
        level = schedule(jnp.broadcast_to(t, z.shape[:1]))
        eps = predict_noise(z, level.gamma)
        if eps.shape != z.shape:  # It might broadcast, and give a wrong bound in silence.
            raise UserError(f"The network returned shape {eps.shape} for z of shape {z.shape}.")
        alpha, sigma, _ = level.against(z)
        return Prediction((z - sigma * eps) / alpha, eps)

    return denoise
