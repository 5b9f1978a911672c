"""The variational bound of Kingma, Salimans, Poole and Ho (2021), in nats per example.

    −log p(x) ≤ E[−log p(x | z₀)] + KL(q(z₁ | x) ‖ N(0, 1)) + E[w(t)·‖ε − ε̂(z_t, t)‖²]

for t uniform on [0, 1]. In continuous time w = γ′(t)/2. With T steps, t is rounded up to the grid,
s = t − 1/T, and w = (T/2)·expm1(γ_t − γ_s).
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from vdm.diffusion.discretisation import DdpmLevels, VdmLevels
from vdm.diffusion.schedules import Denoiser, Schedule


class Bound(NamedTuple):
    """The terms of one draw of the bound, in nats (Kingma et al. 2021).

    The bound = reconstruction + latent + diffusion, and each of those is [n].
    """

    reconstruction: jax.Array
    latent: jax.Array
    diffusion: jax.Array
    t: jax.Array  # as used: on the grid, if there is one
    squared_error: jax.Array  # ‖ε − ε̂‖²
    ends_by_value: jax.Array  # the first two terms, in the examples' shape
    diffusion_by_value: jax.Array


def variational_bound(
    denoiser: Denoiser,
    schedule: Schedule,
    levels: VdmLevels | DdpmLevels,
    examples: jax.Array,
    t: jax.Array,
    eps: jax.Array,
    eps_0: jax.Array,
    timesteps: int = 0,
    gamma_0: float | None = None,
    is_wide: bool = False,
) -> Bound:
    """Returns one draw of the bound on −log p(x) for each example (Kingma et al. 2021).

    Its mean = E[−log p(x | z₀)] + KL(q(z₁ | x) ‖ N(0, 1)) + E[½γ′·‖ε − ε̂‖²], for a schedule that
    is `VariancePreserving`.

    Args:
      examples: Whole-number levels, [n, …].
      t: Each example's time. The bound is the mean over a uniform one.
      eps, eps_0: Standard normal noise for z_t and for z₀.
      timesteps: T, or 0 for continuous time.
      gamma_0: The schedule's γ(0), if it is a constant.
      is_wide: A step down has 1/r = σ_t²/σ_s² times the variance, as with DDPM's β. That multiplies
        its term by r, and adds ½(r − 1 − log r) for each value.
    """
    chex.assert_equal_shape([examples, eps, eps_0])
    chex.assert_shape(t, examples.shape[:1])
    x = levels.values(examples)
    start, end = schedule(jnp.zeros(())), schedule(jnp.ones(()))

    if levels.denoises:
        eps_0 -= denoiser(start.alpha * x + start.sigma * eps_0, jnp.zeros_like(t)).eps
    reconstruction = -levels.log_prob(examples, eps_0, start.gamma if gamma_0 is None else gamma_0)
    # σ₁² − 1 − log σ₁², written in α₁² = 1 − σ₁² so that nothing near 1 is subtracted.
    latent = 0.5 * (end.alpha**2 * (x**2 - 1) + jax.nn.softplus(-end.gamma))

    if timesteps:
        index = jnp.maximum(jnp.ceil(t * timesteps), 1)
        t, s = index / timesteps, (index - 1) / timesteps
        weight = timesteps / 2 * jnp.expm1(schedule(t).gamma - schedule(s).gamma)
    else:
        weight = schedule.gamma_slope(t) / 2
    alpha, sigma, _ = schedule(t).against(x)
    errors = (eps - denoiser(alpha * x + sigma * eps, t).eps) ** 2
    squared_error = _per_example(errors)
    diffusion, by_value = weight * squared_error, weight.reshape(alpha.shape) * errors
    if is_wide and timesteps:
        log_r = 2 * jnp.log(schedule(s).against(x).sigma / sigma)
        by_value = jnp.exp(log_r) * by_value + timesteps / 2 * (jnp.expm1(log_r) - log_r)
        diffusion = _per_example(by_value)
    return Bound(
        _per_example(reconstruction),
        _per_example(latent),
        diffusion,
        t,
        squared_error,
        reconstruction + latent,
        by_value,
    )


def _per_example(values: jax.Array) -> jax.Array:
    return values.sum(axis=tuple(range(1, values.ndim)))
