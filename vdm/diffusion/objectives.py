"""An objective is a density of times and a weight, as in its paper.

A weight here is on d², where x̂ is off by σ·d and ε̂ by α·d. So a paper's weight on ‖ε − ε̂‖² is
multiplied by α², one on ‖x − x̂‖² by σ², and none needs to know what the network predicts.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.scipy.special import ndtri

from vdm.diffusion.predictions import Parametrisation
from vdm.diffusion.schedules import NoiseLevel, time_of


@dataclasses.dataclass(frozen=True)
class Objective:
    """The plain error of the network's output, at uniform times (Ho et al. 2020)."""

    parametrisation: Parametrisation

    def times(self, uniforms: jax.Array) -> jax.Array:
        return self.parametrisation.schedule.trained_time(self._draw(uniforms))

    def weight_on_output(self, t: jax.Array) -> jax.Array:
        level = self.parametrisation.schedule(t)
        return self._weight(t, level) / self.parametrisation.gain(level) ** 2

    def _draw(self, uniforms: jax.Array) -> jax.Array:
        return uniforms

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return self.parametrisation.gain(level) ** 2


@dataclasses.dataclass(frozen=True)
class LogitNormal(Objective):
    """The plain error, at times whose logit is normal (Esser et al. 2024)."""

    mean: float = 0.0
    deviation: float = 1.0

    def _draw(self, uniforms: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(self.mean + self.deviation * ndtri(uniforms))


@dataclasses.dataclass(frozen=True)
class Elbo(Objective):
    """½γ′ on ε: the diffusion term of the variational bound, in nats (Kingma et al. 2021)."""

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return self.parametrisation.schedule.gamma_slope(t) / 2 * level.alpha**2


@dataclasses.dataclass(frozen=True)
class Sigmoid(Elbo):
    """The bound's weight times sigmoid(bias + γ) (Kingma and Gao 2023)."""

    bias: float = 2.0

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return super()._weight(t, level) * jax.nn.sigmoid(self.bias + level.gamma)


@dataclasses.dataclass(frozen=True)
class P2(Objective):
    """(1 + SNR)^−power on ε (Choi et al. 2022)."""

    power: float = 1.0

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return jax.nn.sigmoid(level.gamma) ** self.power * level.alpha**2


@dataclasses.dataclass(frozen=True)
class MinSnr(Objective):
    """min(SNR, cap) on x (Hang et al. 2023)."""

    cap: float = 5.0

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return jnp.minimum(level.alpha**2, self.cap * level.sigma**2)


@dataclasses.dataclass(frozen=True)
class EdmWeighting(Objective):
    """With s = σ/α: ln s is normal, and (s² + d²)/(s·d)² is on x (Karras et al. 2022)."""

    mean: float = -1.2
    deviation: float = 1.2

    def _draw(self, uniforms: jax.Array) -> jax.Array:
        gamma = 2 * (self.mean + self.deviation * ndtri(uniforms))
        return time_of(self.parametrisation.schedule, gamma)

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return level.alpha**2 + (level.sigma / self.parametrisation.sigma_data) ** 2


@dataclasses.dataclass(frozen=True)
class Weighted(Objective):
    """The user's weight on ε, as a function of γ, at uniform times."""

    weight: Callable[[jax.Array], jax.Array]

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return self.weight(level.gamma) * level.alpha**2


OBJECTIVES: dict[str, type[Objective]] = {
    "simple": Objective,
    "logit_normal": LogitNormal,
    "bound": Elbo,
    "sigmoid": Sigmoid,
    "p2": P2,
    "min_snr": MinSnr,
    "edm": EdmWeighting,
}

# Within δ, Huber's is the squared error.
ERRORS: dict[str, Callable[..., jax.Array]] = {
    "squared": lambda difference: difference**2,
    "l1": lambda difference: jnp.abs(difference),
    "huber": lambda difference, delta: 2 * optax.huber_loss(difference, delta=delta),
}
