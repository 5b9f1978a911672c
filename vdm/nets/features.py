"""Fixed features of a network's inputs."""

import math

import jax
import jax.numpy as jnp


def gamma_features(gamma: jax.Array, gamma_min: float, gamma_max: float) -> jax.Array:
    """Slow sines and cosines, which change smoothly between the γ of a small batch."""
    angles = ((gamma - gamma_min) / (gamma_max - gamma_min))[:, None] * jnp.array([1.5, 3, 6, 12])
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def time_embedding(time: jax.Array, size: int) -> jax.Array:
    """Sines, then cosines, of `time` at frequencies that fall from 1 to 1/10,000."""
    angles = time[:, None] * 10_000.0 ** -jnp.linspace(0, 1, size // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def with_fourier_features(z: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Appends fast sines and cosines of each value, which let the network see its last bits."""
    angles = z[..., None] * (2 * math.pi * jnp.array(frequencies))
    angles = angles.reshape(*z.shape[:-1], z.shape[-1] * len(frequencies))
    return jnp.concatenate([z, jnp.sin(angles), jnp.cos(angles)], axis=-1)
