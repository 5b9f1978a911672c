"""Samplers. Each carries z down a grid of times, and sees only a denoiser and a schedule."""

import jax
import jax.numpy as jnp

from vdm.diffusion import noise
from vdm.diffusion.schedules import Denoiser, Schedule


def ancestral(
    denoiser: Denoiser, schedule: Schedule, times: jax.Array, z: jax.Array, keys: jax.Array
) -> jax.Array:
    """Draws each z_s from q(z_s | z_t, x = x̂), and returns z at the last of the falling `times`.

    With c = −expm1(γ_s − γ_t): z_s = α_s·x̂ + σ_s·(√(1 − c)·ε̂ + √c·ξ).
    """

    def step(i: jax.Array, z: jax.Array) -> jax.Array:
        now, then = schedule(times[i]), schedule(times[i + 1])
        x, eps = denoiser(z, times[i])
        # Rounding can make a flat stretch of a learned γ dip, and √c would be NaN.
        c = jnp.maximum(-jnp.expm1(then.gamma - now.gamma), 0)
        fresh = noise.normal(noise.fold_in(keys, i), z.shape[1:])
        return then.alpha * x + then.sigma * (jnp.sqrt(1 - c) * eps + jnp.sqrt(c) * fresh)

    # Only backward passes are slow inside a loop on the CPU, so this one serves every backend.
    return jax.lax.fori_loop(0, len(times) - 1, step, z)


SAMPLERS = {"ancestral": ancestral}
