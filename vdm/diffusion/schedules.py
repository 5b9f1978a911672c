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
    alpha: jax.Array
    sigma: jax.Array
    gamma: jax.Array

    def against(self, examples: jax.Array) -> "NoiseLevel":
        """One level per example, shaped to broadcast over each example's values."""
        axes = tuple(range(self.gamma.ndim, examples.ndim))
        return NoiseLevel(*(jnp.expand_dims(value, axes) for value in self))


class Prediction(NamedTuple):
    x: jax.Array
    eps: jax.Array


class Schedule(Protocol):
    @property
    def steps(self) -> int:
        """T, where a network knows only the times k/T. Else 0."""

    def __call__(self, t: jax.Array) -> NoiseLevel:
        """The level at each time, of any shape."""

    def gamma_slope(self, t: jax.Array) -> jax.Array:
        """dγ/dt."""


# (z of shape [n, …], t of shape [] or [n]) → x̂ and ε̂.
Denoiser = Callable[[jax.Array, jax.Array], Prediction]


@dataclasses.dataclass(frozen=True)
class VariancePreserving:
    """α² = sigmoid(−γ) and σ² = sigmoid(γ), for an elementwise `gamma` from [n] to [n]."""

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
    """The t in (0, 1] whose γ is nearest, by bisection."""

    def halve(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = ends
        middle = (low + high) / 2
        is_early = schedule(middle).gamma < gamma
        return jnp.where(is_early, middle, low), jnp.where(is_early, high, middle)

    return jax.lax.fori_loop(0, _HALVINGS, halve, (jnp.zeros_like(gamma), jnp.ones_like(gamma)))[1]


def noise_denoiser(
    predict_noise: Callable[[jax.Array, jax.Array], jax.Array], schedule: Schedule
) -> Denoiser:
    """The denoiser of a function from z and one γ per example to ε̂."""

    def denoise(z: jax.Array, t: jax.Array) -> Prediction:
        level = schedule(jnp.broadcast_to(t, z.shape[:1]))
        eps = predict_noise(z, level.gamma)
        if eps.shape != z.shape:  # it might broadcast, and give a wrong bound in silence
            raise UserError(f"The network returned shape {eps.shape} for z of shape {z.shape}.")
        alpha, sigma, _ = level.against(z)
        return Prediction((z - sigma * eps) / alpha, eps)

    return denoise
