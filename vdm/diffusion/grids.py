"""The times that a sampler visits: `steps` + 1 of them, falling from `start` to 0."""

import jax
import jax.numpy as jnp

from vdm.diffusion.schedules import NEARLY_PURE_NOISE, Schedule, time_of

_LEAST_NOISE, _MOST_NOISE = 0.002, 80.0  # EDM's, as σ/α


def uniform_grid(schedule: Schedule, steps: int, start: float = 1.0) -> jax.Array:
    """Returns the [steps + 1] times t = start·(1 − i/steps), for a sampler (Song et al. 2021).

    In discrete time, each is rounded to the nearest step.
    """
    times = jnp.linspace(start, 0, steps + 1)
    return jnp.round(times * schedule.steps) / schedule.steps if schedule.steps else times


def leading_grid(schedule: Schedule, steps: int, start: float = 1.0) -> jax.Array:
    """diffusers' default grid, which counts whole strides up from a discrete schedule's first step.

    So it begins up to one stride before `start`. In continuous time it is `uniform`.
    """
    if not schedule.steps:
        return uniform_grid(schedule, steps, start)
    stride = round(start * schedule.steps) // steps
    return jnp.append(jnp.arange(steps)[::-1] * stride + 1, 0) / schedule.steps


def karras_grid(schedule: Schedule, steps: int, start: float = 1.0, rho: float = 7.0) -> jax.Array:
    """Returns [steps + 1] times at which (σ/α)^(1/ρ) falls evenly, from t = start to 0.

    That is eq. 5 of Karras et al. (2022).
    """

    def noise(t: float) -> jax.Array:
        return jnp.exp(schedule(jnp.asarray(t, float)).gamma / 2)

    high = jnp.where(noise(start) > NEARLY_PURE_NOISE, _MOST_NOISE, noise(start))
    # Where t = 0 has no noise at all, the step to it is one more.
    is_clean = noise(0) == 0
    least = jnp.maximum(noise(1 / schedule.steps if schedule.steps else 1e-9), _LEAST_NOISE)
    low = jnp.where(is_clean, jnp.minimum(least, high), noise(0))
    share = jnp.arange(1, steps) / (steps - is_clean)
    between = (high ** (1 / rho) * (1 - share) + low ** (1 / rho) * share) ** rho
    inner = time_of(schedule, 2 * jnp.log(between))
    return jnp.concatenate([jnp.full(1, start, inner.dtype), inner, jnp.zeros(1)])


def warped_grid(schedule: Schedule, steps: int, start: float = 1.0, warp: float = 3.0) -> jax.Array:
    """A `warp` above 1 spends more steps at high noise (Esser et al. 2024, eq. 23)."""
    t = jnp.linspace(1, 0, steps + 1)
    return start * jnp.minimum(warp * t / (1 + (warp - 1) * t), 1)


GRIDS = {
    "uniform": uniform_grid,
    "leading": leading_grid,
    "karras": karras_grid,
    "warped": warped_grid,
}
