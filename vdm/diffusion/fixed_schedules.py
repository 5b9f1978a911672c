"""The fixed schedules of image diffusion and flow.

Each is a curve of α and σ over 0 < t ≤ 1. At t = 0 all give the data itself, with σ = 0, so the
last step of a sampler removes whatever noise the curve starts with.
"""

import abc
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from vdm.diffusion.schedules import NoiseLevel

Curve = tuple[jax.Array, jax.Array]  # α and σ
# A time this near above k/T, in steps, is k/T rounded in float32.
_SAME_STEP = 1e-3
_EARLIEST = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedSchedule(abc.ABC):
    """A noise schedule without learned parameters.

    `shift` multiplies σ/α. It is N/n for images of size N and a schedule made for size n (Hoogeboom
    et al. 2023). `steps` is T, or 0 in continuous time.
    """

    shift: float = 1.0
    steps: int = dataclasses.field(default=0, init=False)

    @abc.abstractmethod
    def curve(self, t: jax.Array) -> Curve: ...

    def size(self, alpha: jax.Array, sigma: jax.Array) -> jax.Array:
        """Returns the norm of (α, σ) that a shift of the schedule leaves unchanged."""
        return jnp.hypot(alpha, sigma)

    def __call__(self, t: jax.Array) -> NoiseLevel:
        t = jnp.asarray(t, float)
        alpha, sigma = self.curve(t)
        if self.shift != 1:
            scale = self.size(alpha, sigma) / self.size(alpha, self.shift * sigma)
            alpha, sigma = scale * alpha, scale * self.shift * sigma
        alpha, sigma = jnp.where(t > 0, alpha, 1), jnp.where(t > 0, sigma, 0)
        return NoiseLevel(alpha, sigma, 2 * (jnp.log(sigma) - jnp.log(alpha)))

    def gamma_slope(self, t: jax.Array) -> jax.Array:
        return jax.jvp(lambda t: self(t).gamma, (t,), (jnp.ones_like(t),))[1]

    def trained_time(self, t: jax.Array) -> jax.Array:
        """Returns the time that training uses for a draw from [0, 1]: never one without noise."""
        if self.steps:
            return jnp.clip(jnp.ceil(t * self.steps), 1, self.steps) / self.steps
        return jnp.clip(t, _EARLIEST, 1 - _EARLIEST)

    def network_time(self, t: jax.Array) -> jax.Array:
        """Returns what a network is told. Steps are counted from 0, as DDPM's networks expect."""
        return t * self.steps - 1 if self.steps else 1000 * t

    def __post_init__(self) -> None:
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            alpha, sigma = map(np.asarray, self.curve(jnp.linspace(0.01, 0.99, 50)))
            if not ((alpha > 0).all() and (sigma > 0).all() and (np.diff(sigma / alpha) > 0).all()):
                raise ValueError("it must give a positive α and σ whose ratio σ/α rises with t.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Discrete(FixedSchedule):
    """α² is the product of 1 − β over the steps so far. Between steps, log α² is linear."""

    steps: int = 1000

    @abc.abstractmethod
    def betas(self) -> np.ndarray: ...

    def curve(self, t: jax.Array) -> Curve:
        falls = np.log1p(-self.betas())
        step = jnp.clip(jnp.ceil(t * self.steps - _SAME_STEP), 1, self.steps)
        index = step.astype(int) - 1
        before, fall = (jnp.asarray(x, float)[index] for x in (falls.cumsum() - falls, falls))
        log_square = before + fall * (t * self.steps - (step - 1))
        return jnp.exp(log_square / 2), jnp.sqrt(-jnp.expm1(log_square))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(_Discrete):
    """The discrete schedule α² = Π(1 − β), whose β is linear (Ho et al. 2020).

    Times of any shape […] give a `NoiseLevel`. The βs are those for 1,000 steps, and are scaled for
    another number. With `power` 2 their roots are linear, as in Rombach et al. (2022).
    """

    beta_start: float = 1e-4
    beta_end: float = 0.02
    power: float = 1.0

    def betas(self) -> np.ndarray:
        first, last = np.array([self.beta_start, self.beta_end]) ** (1 / self.power)
        return np.minimum(
            np.linspace(first, last, self.steps) ** self.power * 1000 / self.steps, 0.999
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiscreteCosine(_Discrete):
    """The discrete schedule α = cos(π/2·(t + offset)/(1 + offset)) (Nichol and Dhariwal 2021).

    Times of any shape […] give a `NoiseLevel`.
    """

    offset: float = 0.008

    def betas(self) -> np.ndarray:
        t = np.linspace(0, 1, self.steps + 1)
        squares = np.cos((t + self.offset) / (1 + self.offset) * np.pi / 2) ** 2
        return np.minimum(1 - squares[1:] / squares[:-1], 0.999)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exponential(_Discrete):
    """α² = e^(−rate·t)."""

    rate: float = 12.0

    def betas(self) -> np.ndarray:
        return np.full(self.steps, -math.expm1(-self.rate / self.steps))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cosine(FixedSchedule):
    """The schedule α = cos(πt/2) and σ = sin(πt/2) (Hoogeboom et al. 2023).

    Times of any shape […] give a `NoiseLevel`. It is cut to |γ| ≤ `limit`, so that ε still tells
    x at t = 1. In every such schedule, `shift` multiplies σ/α, which suits larger images.
    """

    limit: float = 15.0

    def curve(self, t: jax.Array) -> Curve:
        edge = math.atan(math.exp(-self.limit / 2))
        span = math.pi / 2 - 2 * edge
        return jnp.sin(edge + span * (1 - t)), jnp.sin(edge + span * t)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SquareRoot(FixedSchedule):
    """The schedule α² = 1 − t, cut to |γ| ≤ `limit`."""

    limit: float = 15.0

    def curve(self, t: jax.Array) -> Curve:
        edge = 1 / (1 + math.exp(self.limit))
        return jnp.sqrt(edge + (1 - 2 * edge) * (1 - t)), jnp.sqrt(edge + (1 - 2 * edge) * t)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flow(FixedSchedule):
    """The schedule α = 1 − t and σ = t of rectified flow (Liu et al. 2023; Lipman et al. 2023).

    Times of any shape […] give a `NoiseLevel`.
    """

    sigma_min: float = 1e-5

    def curve(self, t: jax.Array) -> Curve:
        return 1 - t, self.sigma_min + (1 - self.sigma_min) * t

    def size(self, alpha: jax.Array, sigma: jax.Array) -> jax.Array:
        return alpha + sigma


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Exploding(FixedSchedule):
    """A variance-exploding schedule, in which α = 1."""

    sigma_min: float = 0.002
    sigma_max: float = 80.0

    @abc.abstractmethod
    def sigma(self, t: jax.Array) -> jax.Array: ...

    def curve(self, t: jax.Array) -> Curve:
        return jnp.ones_like(t), self.sigma(t)

    def size(self, alpha: jax.Array, sigma: jax.Array) -> jax.Array:
        return alpha

    def network_time(self, t: jax.Array) -> jax.Array:
        return 1000 * jnp.log(self.sigma(t) / self.sigma_min) / self._log_range()

    def _log_range(self) -> jax.Array:
        return jnp.log(self.sigma_max / self.sigma_min)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Karras(_Exploding):
    """The schedule with α = 1 in which σ^(1/ρ) is linear in t (Karras et al. 2022, eq. 5).

    Times of any shape […] give a `NoiseLevel`.
    """

    rho: float = 7.0

    def sigma(self, t: jax.Array) -> jax.Array:
        low, high = self.sigma_min ** (1 / self.rho), self.sigma_max ** (1 / self.rho)
        return (low + t * (high - low)) ** self.rho


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogSpaced(_Exploding):
    """The variance-exploding schedule of Song et al. (2021), in which ln σ is linear in t."""

    def sigma(self, t: jax.Array) -> jax.Array:
        return self.sigma_min * jnp.exp(t * self._log_range())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edm(_Exploding):
    """With uniform t, ln σ is normal, within σ's range (Karras et al. 2022, table 1)."""

    mean: float = -1.2
    deviation: float = 1.2

    def sigma(self, t: jax.Array) -> jax.Array:
        below, above = (
            math.erfc(sign * (math.log(end) - self.mean) / self.deviation / math.sqrt(2)) / 2
            for sign, end in ((-1, self.sigma_min), (1, self.sigma_max))
        )
        # Each tail is measured from its own end, where float32 has digits to spare.
        mass = 1 - below - above
        normal = jnp.where(t < 0.5, ndtri(below + t * mass), -ndtri(above + (1 - t) * mass))
        return jnp.exp(self.mean + self.deviation * normal)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Custom(FixedSchedule):
    """A schedule of your own, whose `function` gives (α, σ) = function(t).

    Times of any shape […] give a `NoiseLevel`. σ/α must rise with t (Kingma et al. 2021).
    """

    function: Callable[[jax.Array], Curve]

    def curve(self, t: jax.Array) -> Curve:
        return self.function(t)


FIXED_SCHEDULES: dict[str, type[FixedSchedule]] = {
    "linear": Linear,
    "discrete_cosine": DiscreteCosine,
    "exponential": Exponential,
    "cosine": Cosine,
    "square_root": SquareRoot,
    "karras": Karras,
    "log_spaced": LogSpaced,
    "edm": Edm,
    "flow": Flow,
}
