"""Samples a trained model's posterior under a noisy measurement: python examples/posterior.py"""

from collections.abc import Callable

import jax
import numpy as np
from own_loop import FLOW, sample, train

from vdm import diffusion


def given(
    denoiser: diffusion.Denoiser,
    schedule: diffusion.Schedule,
    measure: Callable,
    y: np.ndarray,
    noise: float,
) -> diffusion.Denoiser:
    """Conditions on y = measure(x) + noise·ξ by moment matching (Rozet et al. 2024)."""

    def one(z: jax.Array, t: jax.Array) -> diffusion.Prediction:
        alpha, sigma, _ = schedule(t)
        x, along = jax.linearize(lambda z: denoiser(z[None], t).x[0], z)
        expected, forward = jax.linearize(measure, x)

        def moved(r: jax.Array) -> jax.Array:
            """The covariance of x given z is σ²/α times the denoiser's Jacobian."""
            return along(jax.linear_transpose(forward, x)(r)[0]) * sigma**2 / alpha.clip(0.1)

        r, _ = jax.scipy.sparse.linalg.cg(
            lambda r: noise**2 * r + forward(moved(r)), y - expected, maxiter=3
        )
        return diffusion.Prediction(x := x + moved(r), (z - alpha * x) / sigma)

    return jax.vmap(one, (0, None))


if __name__ == "__main__":
    prior, weights, y, noise = (
        np.array([[1, 0.6], [0.6, 0.8]]),
        np.array([[1, 0.5]]),
        np.ones(1),
        0.5,
    )
    points = np.random.default_rng(0).multivariate_normal([0, 0], prior, 50_000)
    posterior = given(
        train(jax.numpy.array(points)), FLOW.schedule, lambda x: weights @ x, y, noise
    )
    draws = np.array(sample(posterior, 4000))

    gain = prior @ weights.T / (weights @ prior @ weights.T + noise**2)
    print("mean", *draws.mean(axis=0), "exact", *gain @ y)
    print(
        "covariance", *np.cov(draws.T).ravel(), "exact", *(prior - gain @ weights @ prior).ravel()
    )
