"""What a network predicts: some a·ε + b·x.

With z = α·x + σ·ε that is two equations in x and ε, and so one formula serves every type.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from vdm.diffusion.fixed_schedules import FixedSchedule, Flow
from vdm.diffusion.schedules import Denoiser, NoiseLevel, Prediction

PREDICTIONS = ("eps", "x", "v", "flow", "edm")

# (input, one time for each example) → output
Network = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Parametrisation:
    """`v` is from Salimans and Ho (2022), and `edm` the preconditioning of Karras et al. (2022)."""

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
        """An output that is off by gain·d has x̂ off by σ·d, and ε̂ by α·d the other way."""
        a, b = self._mixture(level)
        return b * level.sigma - a * level.alpha

    def output(self, network: Network, z: jax.Array, t: jax.Array) -> jax.Array:
        """`t` is [n]."""
        level = self.schedule(t)
        alpha, sigma, _ = level.against(z)
        if self.name == "edm":
            return network(z / jnp.hypot(self.sigma_data * alpha, sigma), level.gamma / 8)
        return network(z / spread(alpha, sigma), self.schedule.network_time(t))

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
    """What z is divided by to keep its size near 1. It matters only where the noise explodes."""
    return jnp.maximum(jnp.hypot(alpha, sigma), 1)
