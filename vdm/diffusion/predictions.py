"""What a network predicts: some a·ε + b·x.

With z = α·x + σ·ε that is two equations in x and ε, and so one formula serves every type.
"""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from vdm.diffusion.fixed_schedules import FixedSchedule, Flow
from vdm.diffusion.schedules import Denoiser, NoiseLevel, Prediction

PREDICTIONS = ("eps", "x", "v", "flow", "edm")


class Network(Protocol):
    """A function with output = network(z, time), for z of [n, …] and a time of [n].

    Its output has z's shape, and is what a `Parametrisation` names (Karras et al. 2022).
    """

    def __call__(self, z: jax.Array, time: jax.Array, /) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Parametrisation:
    """Says what a network predicts, and makes a denoiser of it.

    `name` is `eps`, `x`, `v` = α·ε − σ·x (Salimans and Ho 2022), `flow` = ε − x, or `edm` for the
    preconditioning of Karras et al. (2022). `denoiser(network)` takes a function from z of [n, …]
    and a time of [n] to z's shape. That time runs from 0 to about 1,000, and for `edm` is γ/8.
    """

    name: str
    schedule: FixedSchedule
    sigma_data: float = 0.5

    def __post_init__(self) -> None:
        with jax.ensure_compile_time_eval():
            loses_the_data = bool(self.schedule(jnp.ones(())).alpha < 1e-6)
        if self.name in ("eps", "edm") and loses_the_data:
            raise ValueError(
                f"Predicting {self.name} needs α above 0, and this schedule has α = 0 at "
                "t = 1, where sampling starts. Predict flow, v or x."
            )
        if self.name == "flow" and not isinstance(self.schedule, Flow):
            raise ValueError(
                "Only the flow schedule has the velocity `flow`. On another, predict v."
            )

    def target(self, level: NoiseLevel, x: jax.Array, eps: jax.Array) -> jax.Array:
        a, b = self._mixture(level.against(x))
        return a * eps + b * x

    def gain(self, level: NoiseLevel) -> jax.Array:
        """Returns how an error of the network's output carries over to its predictions.

        An output that is off by gain·d has x̂ off by σ·d, and ε̂ by α·d the other way.
        """
        a, b = self._mixture(level)
        return b * level.sigma - a * level.alpha

    def output(self, network: Network, z: jax.Array, t: jax.Array) -> jax.Array:
        """Returns the network's output, given z and t of [n] in the scales that it expects."""
        alpha, sigma, _ = self.schedule(t).against(z)
        is_edm = self.name == "edm"
        size = jnp.hypot(self.sigma_data * alpha, sigma) if is_edm else spread(alpha, sigma)
        return network(z / size, self.network_time(t))

    def network_time(self, t: jax.Array) -> jax.Array:
        return self.schedule(t).gamma / 8 if self.name == "edm" else self.schedule.network_time(t)

    def denoiser(self, network: Network) -> Denoiser:
        def denoise(z: jax.Array, t: jax.Array) -> Prediction:
            t = jnp.broadcast_to(t, z.shape[:1])
            output, level = self.output(network, z, t), self.schedule(t).against(z)
            (a, b), gain = self._mixture(level), self.gain(level)
            return Prediction(
                (level.sigma * output - a * z) / gain, (b * z - level.alpha * output) / gain
            )

        return denoise

    def _mixture(self, level: NoiseLevel) -> tuple[Any, Any]:
        alpha, sigma, _ = level
        if self.name == "v":
            return alpha / jnp.hypot(alpha, sigma), -sigma / jnp.hypot(alpha, sigma)
        if self.name == "edm":
            size = jnp.hypot(self.sigma_data * alpha, sigma)
            return -alpha * self.sigma_data / size, sigma / (self.sigma_data * size)
        if self.name == "flow":
            assert isinstance(self.schedule, Flow)
            return 1 - self.schedule.sigma_min, -1
        return (1, 0) if self.name == "eps" else (0, 1)


def spread(alpha: jax.Array, sigma: jax.Array) -> jax.Array:
    """Returns what z is divided by to keep its size near 1.

    It matters only where the noise explodes.
    """
    return jnp.maximum(jnp.hypot(alpha, sigma), 1)
