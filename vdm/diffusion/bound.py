"""The variational bound of Kingma, Salimans, Poole and Ho (2021), in nats per example.

    −log p(x) ≤ E[−log p(x | z₀)] + KL(q(z₁ | x) ‖ N(0, 1)) + E[w(t)·‖ε − ε̂(z_t, t)‖²]

for t uniform on [0, 1]. In continuous time w = γ′(t)/2. With T steps, t is rounded up to the grid,
s = t − 1/T, and w = (T/2)·expm1(γ_t − γ_s). Where each value has its own γ, it has its own w.

The decoders p(x | z₀) come first: VDM's, and DDPM's (Ho et al. 2020). Both are in their paper's
section 3.3.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jax.scipy.special import log_ndtr
from scipy import special

from vdm.diffusion import noise
from vdm.diffusion.schedules import (
    Denoiser,
    Schedule,
    VariancePreserving,
    mean_over_values,
    noise_denoiser,
)

# With levels this many deviations apart and |ε| ≤ 6, those more than three away weigh under e^−32.
_NEAR, _DEVIATIONS_APART = 3, 4
# In squared spacings. At the wide one, the grid moves a mean by under 0.005 spacings.
_LEAST_VARIANCE, _WIDE_VARIANCE = 1e-4, 0.35


@dataclasses.dataclass(frozen=True)
class VdmLevels:
    """`count` levels at the centres of equal bins of [−1, 1] (Kingma et al. 2021).

    `values(levels)` maps whole numbers of [n, …] to x.
    The decoder sees y = z₀/α₀ = x + e^(γ₀/2)·ε, and p(k | y) ∝ exp(−½(y − x_k)²·e^(−γ₀)).
    """

    count: int
    denoises: ClassVar[bool] = False  # It decodes y itself, and not the network's x̂.

    @property
    def spacing(self) -> float:
        return 2 / self.count

    def values(self, levels: jax.Array) -> jax.Array:
        return 2 * (jnp.asarray(levels, float) + 0.5) / self.count - 1

    def log_prob(self, levels: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
        """Returns log p(levels | y) for each value, where y was drawn with the noise `eps`.

        A `gamma_0` that is a Python float spares compiling the form that it doesn't need.
        """
        levels, spacing = jnp.asarray(levels, float), self.spacing

        # (y − x_k)/e^(γ₀/2) comes from the whole number of levels between them: forming y first
        # would round away the low bits of the noise.
        def among(others: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
            gaps = (levels - others) * (spacing * jnp.exp(-gamma_0 / 2))
            exists = (others >= 0) & (others < self.count)
            return -jax.nn.logsumexp(-gaps * (eps + gaps / 2), axis=0, where=exists)

        def steps(first: int, last: int) -> jax.Array:
            return jnp.arange(first, last + 1).reshape(-1, *[1] * levels.ndim)

        near = functools.partial(among, levels + steps(-_NEAR, _NEAR))
        every = functools.partial(among, steps(0, self.count - 1))
        is_narrow = gamma_0 <= 2 * math.log(spacing / _DEVIATIONS_APART)
        if isinstance(is_narrow, bool):
            return (near if is_narrow else every)(eps, gamma_0)
        # Without `checkpoint`, either branch would fill in the other's residuals.
        branches = (jax.checkpoint(near), jax.checkpoint(every))
        return jax.lax.cond(jnp.all(is_narrow), *branches, eps, gamma_0)

    def weights(self, levels: np.ndarray, centre: np.ndarray, deviation: float) -> Any:
        """Returns the decoder's probabilities up to a factor, in float64, for an entropy coder."""
        exponents = -0.5 * (((levels + 0.5) * self.spacing - 1 - centre) / deviation) ** 2
        return np.exp(exponents - exponents.max(axis=-1, keepdims=True))

    def posterior_mean(self, mean: jax.Array, variance: jax.Array) -> jax.Array:
        """Returns the mean of the levels' values, each weighted by a normal density at it.

        Where that density is wide, this is the density's own mean, held within the levels.
        """
        mean, variance = (mean + 1) * self.count / 2 - 0.5, variance * (self.count / 2) ** 2
        inside = jnp.clip(mean, 0, self.count - 1)
        nearest = jnp.round(inside)
        total, pull = jnp.ones(()), jnp.zeros(())
        precision = 1 / (variance + _LEAST_VARIANCE)
        # Or a CPU would compute these again for each neighbour, one value at a time.
        mean, nearest, precision = optimization_barrier((mean, nearest, precision))
        for step in (-2, -1, 1, 2):
            exists = (nearest + step >= 0) & (nearest + step < self.count)
            exponent = step * (mean - nearest - step / 2) * precision
            weight = jnp.exp(jnp.where(exists, exponent, -jnp.inf))
            total, pull = total + weight, pull + step * weight
        return self.values(jnp.where(variance < _WIDE_VARIANCE, nearest + pull / total, inside))

    def most_likely(self, y: jax.Array) -> jax.Array:
        nearest = jnp.floor((y + 1) * self.count / 2)
        return jnp.clip(nearest, 0, self.count - 1).astype(jnp.int32)

    def draw(self, key: jax.Array, y: jax.Array, gamma_0: jax.Array) -> jax.Array:
        distances = y[..., None] - self.values(jnp.arange(self.count))
        return jax.random.categorical(key, -0.5 * distances**2 * jnp.exp(-gamma_0)[..., None])


@dataclasses.dataclass(frozen=True)
class DdpmLevels:
    """`count` levels from −1 to 1. Each gets the mass that a normal density around x̂(z₀), of
    deviation e^(γ₀/2), has in its bin. The outer bins are open."""

    count: int
    denoises: ClassVar[bool] = True

    @property
    def spacing(self) -> float:
        return 2 / (self.count - 1)

    def values(self, levels: jax.Array) -> jax.Array:
        return 2 * jnp.asarray(levels, float) / (self.count - 1) - 1

    def nearest(self, values: jax.Array) -> jax.Array:
        levels = jnp.round((jnp.clip(values, -1, 1) + 1) * (self.count - 1) / 2)
        return levels.astype(np.min_scalar_type(self.count - 1))

    def log_prob(self, levels: jax.Array, eps: jax.Array, gamma_0: jax.Array | float) -> jax.Array:
        """Returns each value's log p(levels | z₀), where x̂ is `eps` deviations above the truth."""
        half = self.spacing / 2 * jnp.exp(-gamma_0 / 2)
        low = jnp.where(levels == 0, -jnp.inf, -eps - half)
        high = jnp.where(levels == self.count - 1, jnp.inf, half - eps)
        # Mirrored into the lower tail, where the logarithm keeps its digits.
        low, high = jnp.minimum(low, -high), jnp.minimum(high, -low)
        return log_ndtr(high) + jnp.log(-jnp.expm1(log_ndtr(low) - log_ndtr(high)))

    def weights(self, levels: np.ndarray, centre: np.ndarray, deviation: float) -> Any:
        """Returns the decoder's probabilities up to a factor, in float64, for an entropy coder."""
        gaps, half = (levels * self.spacing - 1 - centre) / deviation, self.spacing / 2 / deviation
        below = np.where(levels == 0, 0, special.ndtr(gaps - half))
        return np.where(levels == self.count - 1, 1, special.ndtr(gaps + half)) - below


class Bound(NamedTuple):
    """The terms of one draw of the bound, in nats (Kingma et al. 2021).

    The bound = reconstruction + latent + diffusion, and each of those is [n].
    """

    reconstruction: jax.Array
    latent: jax.Array
    diffusion: jax.Array
    t: jax.Array  # as used: on the grid, if there is one
    squared_error: jax.Array  # ‖ε − ε̂‖², in which each value counts by its w over their mean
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
    scored: jax.Array | None = None,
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
      scored: Which values count, in a shape that broadcasts. By default all do.
    """
    chex.assert_equal_shape([examples, eps, eps_0])
    chex.assert_shape(t, examples.shape[:1])
    x = levels.values(examples)
    start, end = schedule(jnp.zeros(())), schedule(jnp.ones(()))

    def counted(by_value: jax.Array) -> jax.Array:
        return by_value if scored is None else jnp.where(scored, by_value, 0)

    if levels.denoises:
        eps_0 -= denoiser(start.alpha * x + start.sigma * eps_0, jnp.zeros_like(t)).eps
    reconstruction = -levels.log_prob(examples, eps_0, start.gamma if gamma_0 is None else gamma_0)
    # σ₁² − 1 − log σ₁², written in α₁² = 1 − σ₁² so that nothing near 1 is subtracted.
    latent = 0.5 * (end.alpha**2 * (x**2 - 1) + jax.nn.softplus(-end.gamma))
    reconstruction, latent = counted(reconstruction), counted(latent)

    if timesteps:
        index = jnp.maximum(jnp.ceil(t * timesteps), 1)
        t, s = index / timesteps, (index - 1) / timesteps
        weight = timesteps / 2 * jnp.expm1(schedule(t).gamma - schedule(s).gamma)
    else:
        weight = schedule.gamma_slope(t) / 2
    alpha, sigma, _ = schedule(t).against(x)
    errors = counted((eps - denoiser(alpha * x + sigma * eps, t).eps) ** 2)
    by_value = weight.reshape(alpha.shape) * errors
    if weight.ndim == 1:
        squared_error = _per_example(errors)
        diffusion = weight * squared_error
    else:
        diffusion, mean_weight = _per_example(by_value), mean_over_values(weight)
        squared_error = diffusion / jnp.where(mean_weight > 0, mean_weight, 1)
    if is_wide and timesteps:
        log_r = 2 * jnp.log(schedule(s).against(x).sigma / sigma)
        by_value = counted(jnp.exp(log_r) * by_value + timesteps / 2 * (jnp.expm1(log_r) - log_r))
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


def bound_noise(keys: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns the noise for z_t, and that for z₀, from each example's key."""
    eps, eps_0 = (noise.normal(noise.fold_in(keys, use), shape) for use in (1, 2))
    return eps, eps_0


def _per_example(values: jax.Array) -> jax.Array:
    return values.sum(axis=tuple(range(1, values.ndim)))


@dataclasses.dataclass(frozen=True)
class Density:
    """A diffusion model as a distribution over images.

    Dividing z by √(α² + σ²) makes any schedule variance-preserving, and changes neither γ nor ε. So
    for its likelihood every Gaussian diffusion model is a VDM, with a decoder of its own.

    Attributes:
      schedule: From the latent that is decoded, at t = 0, to the one that the prior N(0, 1) gives.
      predict_noise: From z and one γ per example to ε̂.
      steps: The transitions between latents, or 0 in continuous time.
      masses: Where times are best drawn, for `times.draw`. None is uniform.
      is_wide: A step down has the variance of q(z_t | z_s), and not that of q(z_s | z_t, x).
    """

    schedule: VariancePreserving
    predict_noise: Callable[[jax.Array, jax.Array], jax.Array]
    decoder: VdmLevels | DdpmLevels
    steps: int
    masses: jax.Array | None = None
    is_wide: bool = False

    def bound(
        self,
        examples: jax.Array,
        t: jax.Array,
        eps: jax.Array,
        eps_0: jax.Array,
        scored: jax.Array | None = None,
    ) -> Bound:
        denoiser = noise_denoiser(self.predict_noise, self.schedule)
        return variational_bound(
            denoiser,
            self.schedule,
            self.decoder,
            examples,
            t,
            eps,
            eps_0,
            self.steps,
            is_wide=self.is_wide,
            scored=scored,
        )
