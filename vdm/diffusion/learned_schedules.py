"""The γ(t) schedules of Kingma et al. (2021). google-research/vdm's keep its parameters' names.

Each maps times of shape [n] to γ of shape [n], element by element, and rises with t.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn import initializers


class FixedGamma(nn.Module):
    """Linear from `gamma_min` to `gamma_max`."""

    gamma_min: float
    gamma_max: float

    def __call__(self, t: jax.Array) -> jax.Array:
        return self.gamma_min + (self.gamma_max - self.gamma_min) * t


class ScalarGamma(nn.Module):
    """`b + |w|·t`: linear, with learned ends."""

    gamma_min: float
    gamma_max: float

    @nn.compact
    def __call__(self, t: jax.Array) -> jax.Array:
        w = self.param("w", initializers.constant(self.gamma_max - self.gamma_min), (1,))
        b = self.param("b", initializers.constant(self.gamma_min), (1,))
        return b + jnp.abs(w) * t


class PinnedGamma(nn.Module):
    """`b + |w|·shape(t)`, for a shape that rises from exactly 0 to exactly 1 (appendix I.2).

    The shape is piecewise linear. Its pieces shorten toward t = 1, where the best one is steep.
    """

    gamma_min: float
    gamma_max: float
    pieces: int = 32

    def setup(self) -> None:
        self.ends = ScalarGamma(self.gamma_min, self.gamma_max)
        self.log_slopes = self.param("log_slopes", initializers.zeros, (self.pieces,))

    def __call__(self, t: jax.Array) -> jax.Array:
        return self.line(self.shape(t))

    def line(self, shaped: jax.Array) -> jax.Array:
        return self.ends(shaped)

    def shape(self, t: jax.Array) -> jax.Array:
        knots = 1 - jnp.linspace(1, 0, self.pieces + 1) ** 2
        rises = jax.nn.softmax(self.log_slopes) * jnp.diff(knots)
        heights = jnp.cumulative_sum(rises, include_initial=True)
        return jnp.interp(t, knots, heights / heights[-1])


class NetworkGamma(nn.Module):
    """A line plus a monotone network of one hidden layer. Its ends aren't pinned."""

    gamma_min: float
    gamma_max: float
    hidden_units: int = 1024

    @nn.compact
    def __call__(self, t: jax.Array) -> jax.Array:
        small = initializers.normal(0.01)
        span = initializers.constant(self.gamma_max - self.gamma_min)
        line = _MonotoneDense(1, span, initializers.constant(self.gamma_min), name="l1")
        widen = _MonotoneDense(self.hidden_units, small, initializers.zeros, name="l2")
        narrow = _MonotoneDense(1, small, None, name="l3")

        t = t[:, None]
        hidden = 2 * nn.sigmoid(widen(2 * t - 1)) - 1
        return (line(t) + narrow(hidden) / self.hidden_units)[:, 0]


class _MonotoneDense(nn.Module):
    features: int
    kernel_init: initializers.Initializer
    bias_init: initializers.Initializer | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x @ jnp.abs(self.param("kernel", self.kernel_init, (x.shape[-1], self.features)))
        return y + self.param("bias", self.bias_init, (self.features,)) if self.bias_init else y


LEARNED_SCHEDULES = {
    "fixed": FixedGamma,
    "learnable_scalar": ScalarGamma,
    "learnable_nnet": NetworkGamma,
    "learnable_pinned": PinnedGamma,
}
