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

from vdm.diffusion import noise
from vdm.diffusion.predictions import Network, Parametrisation
from vdm.diffusion.schedules import NoiseLevel, time_of


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss = ‖output − target‖² of what the network predicts, at uniform t (Ho et al. 2020).

    `loss(network, key, x)` returns [n] losses for examples of [n, …]. The other objectives change
    the weight or the density of times, and have the same method.
    """

    parametrisation: Parametrisation

    def loss(self, network: Network, key: jax.Array, x: jax.Array) -> jax.Array:
        """Returns each example's weighted mean squared error, at evenly spread times."""
        keys, uniforms = jax.vmap(noise.stratified, (None, 0, None))(
            key, jnp.arange(len(x)), len(x)
        )
        t = self.times(uniforms)
        level, eps = self.parametrisation.schedule(t), noise.normal(keys, x.shape[1:])
        alpha, sigma, _ = level.against(x)
        output = self.parametrisation.output(network, alpha * x + sigma * eps, t)
        errors = (output - self.parametrisation.target(level, x, eps)) ** 2
        return self.weight_on_output(t) * errors.reshape(len(x), -1).mean(axis=1)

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
    """The plain error at t = sigmoid(mean + deviation·ξ), for normal ξ (Esser et al. 2024).

    It is an `Objective`, and gives [n] losses.
    """

    mean: float = 0.0
    deviation: float = 1.0

    def _draw(self, uniforms: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(self.mean + self.deviation * ndtri(uniforms))


@dataclasses.dataclass(frozen=True)
class Elbo(Objective):
    """The loss = ½γ′·‖ε − ε̂‖², the bound's diffusion term in nats (Kingma et al. 2021).

    It is an `Objective`, and gives [n] losses.
    """

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return self.parametrisation.schedule.gamma_slope(t) / 2 * level.alpha**2


@dataclasses.dataclass(frozen=True)
class Sigmoid(Elbo):
    """The loss = ½γ′·sigmoid(bias + γ)·‖ε − ε̂‖² (Kingma and Gao 2023).

    It is an `Objective`, and gives [n] losses.
    """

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
    """The loss = min(α²/σ², cap)·‖x − x̂‖² (Hang et al. 2023).

    It is an `Objective`, and gives [n] losses.
    """

    cap: float = 5.0

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return jnp.minimum(level.alpha**2, self.cap * level.sigma**2)


@dataclasses.dataclass(frozen=True)
class EdmWeighting(Objective):
    """The loss = (s² + d²)/(s·d)²·‖x − x̂‖², where ln s is normal (Karras et al. 2022).

    It is an `Objective`, and gives [n] losses. Here s is σ/α, and d is `sigma_data`.
    """

    mean: float = -1.2
    deviation: float = 1.2

    def _draw(self, uniforms: jax.Array) -> jax.Array:
        gamma = 2 * (self.mean + self.deviation * ndtri(uniforms))
        return time_of(self.parametrisation.schedule, gamma)

    def _weight(self, t: jax.Array, level: NoiseLevel) -> jax.Array:
        return level.alpha**2 + (level.sigma / self.parametrisation.sigma_data) ** 2


@dataclasses.dataclass(frozen=True)
class Weighted(Objective):
    """The loss = weight(γ)·‖ε − ε̂‖² for a weight of your own (Kingma and Gao 2023).

    It is an `Objective`, and gives [n] losses.
    """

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
