"""Classifier-free guidance, thresholding and inpainting. Each wraps a denoiser in another."""

import jax
import jax.numpy as jnp

from vdm.diffusion.schedules import Denoiser, Prediction, Schedule


def guided(
    conditional: Denoiser, without: Denoiser, scale: float, interval: tuple[float, ...] = (0, 1)
) -> Denoiser:
    """Classifier-free guidance (Ho and Salimans 2022): without + scale·(with − without).

    It applies for t within the interval (Kynkäänniemi et al. 2024). Outside it, the second network
    call is saved.
    """

    def denoise(z: jax.Array, t: jax.Array) -> Prediction:
        plain, is_inside = conditional(z, t), (interval[0] <= t) & (t <= interval[1])

        def pushed() -> Prediction:
            extra = (scale - 1) * is_inside.reshape(-1, *[1] * (z.ndim - 1))
            return jax.tree.map(lambda a, b: a + extra * (a - b), plain, without(z, t))

        return jax.lax.cond(is_inside.any(), pushed, lambda: plain)

    return denoise if scale != 1 else conditional


def clipped(denoiser: Denoiser, schedule: Schedule, most: float = 1) -> Denoiser:
    """Static thresholding: x̂ is held within ±`most`."""
    return lambda z, t: _from_x(jnp.clip(denoiser(z, t).x, -most, most), z, schedule, t)


def thresholded(
    denoiser: Denoiser, schedule: Schedule, percentile: float, most: float = jnp.inf
) -> Denoiser:
    """Dynamic thresholding (Saharia et al. 2022): each x̂ is clipped at that percentile of its
    sizes or at `most`, and scaled into [−1, 1]."""

    def denoise(z: jax.Array, t: jax.Array) -> Prediction:
        x = denoiser(z, t).x
        limit = jnp.percentile(jnp.abs(x).reshape(len(x), -1), percentile, axis=1)
        limit = jnp.clip(limit, 1, most).reshape(-1, *[1] * (x.ndim - 1))
        return _from_x(jnp.clip(x / limit, -1, 1), z, schedule, t)

    return denoise


def inpainting(
    denoiser: Denoiser, schedule: Schedule, known: jax.Array, is_open: jax.Array
) -> Denoiser:
    """x̂ is `known` wherever it isn't open, so z there is the known picture with due noise."""
    return lambda z, t: _from_x(jnp.where(is_open, denoiser(z, t).x, known), z, schedule, t)


def recording(denoiser: Denoiser, times: jax.Array, frames: jax.Ref) -> Denoiser:
    """Writes z and x̂ at each of `times` into `frames`, which is [times, 2, *z's shape]."""

    def denoise(z: jax.Array, t: jax.Array) -> Prediction:
        prediction, is_now = denoiser(z, t), times == jnp.ravel(t)[0]
        place = jnp.argmax(is_now)
        frames[place] = jnp.where(is_now.any(), jnp.stack([z, prediction.x]), frames[place])
        return prediction

    return denoise


def _from_x(x: jax.Array, z: jax.Array, schedule: Schedule, t: jax.Array) -> Prediction:
    alpha, sigma, _ = schedule(t).against(z)
    return Prediction(x, (z - alpha * x) / sigma)
