"""The EMA of the weights, and the power averages of Karras et al. (2024, section 3)."""

import abc
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike


class MovingAverage(abc.ABC):
    """average ← average + share·(weights − average)."""

    @abc.abstractmethod
    def share(self, step: jax.Array) -> jax.Array:
        """Returns the new parameters' share of the average. `step` counts the earlier updates."""

    def update(self, average: Any, params: Any, step: jax.Array, averaged: Any) -> Any:
        """Returns the average after this step. Where `averaged` is False, it is a copy."""
        share = self.share(step)
        return jax.tree.map(
            lambda old, new, blend: old + share * (new - old) if blend else new,
            average,
            params,
            averaged,
        )


@dataclasses.dataclass(frozen=True)
class Ema(MovingAverage):
    """An exponential moving average with the decay d, whose share is 1 − d.

    With `warmup`, d = min(rate, (1 + step)/(10 + step)). Without it, a rate of 0.9999 leaves 90% of
    the initial weights in the average after 1,000 steps.
    """

    rate: float
    warmup: bool

    def share(self, step: jax.Array) -> jax.Array:
        # 1 − d is formed in Python: in float32, 1 − 0.9999 has only three good digits.
        return jnp.maximum(1 - self.rate, 9 / (10.0 + step) if self.warmup else 0)


@dataclasses.dataclass(frozen=True)
class PowerEma(MovingAverage):
    """A power-function EMA.

    After t steps, step τ weighs in proportion to τ^g. `width` is that profile's deviation/t.
    """

    width: float

    def share(self, step: jax.Array) -> jax.Array:
        return -jnp.expm1((_exponent(self.width) + 1) * jnp.log1p(-1 / (step + 1.0)))


class AverageState(NamedTuple):
    step: jax.Array
    average: Any


def ema(rate: float, warmup: bool = True) -> optax.GradientTransformation:
    """Keeps average = rate·average + (1 − rate)·weights (Polyak and Juditsky 1992).

    Chain it last, since it adds the updates to the parameters. It leaves the updates as they are.
    `optax.tree.get(state, "average")` is a tree of the parameters' shapes […]. With `warmup` the
    rate is at most (1 + step)/(10 + step), so that the first weights are soon forgotten.
    """
    return _keeping(Ema(rate, warmup))


def power_ema(width: float) -> optax.GradientTransformation:
    """Keeps average = Σ τ^g·weights(τ)/Σ τ^g over the steps τ so far (Karras et al. 2024).

    `width` is that profile's deviation as a share of the steps, at most 0.28. Use it as `ema`. Its
    average is a tree of the parameters' shapes […].
    """
    return _keeping(PowerEma(width))


def _keeping(rule: MovingAverage) -> optax.GradientTransformation:
    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, AverageState]:
        if params is None:
            raise ValueError("An average of the weights needs `params` in `update`.")
        moved, everywhere = (
            optax.apply_updates(params, updates),
            jax.tree.map(lambda _: True, params),
        )
        average = rule.update(state.average, moved, state.step, everywhere)
        return updates, AverageState(state.step + 1, average)

    return optax.GradientTransformation(
        lambda params: AverageState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params)),
        update,
    )


def blend(steps: ArrayLike, widths: ArrayLike, step: int, width: float) -> tuple[np.ndarray, float]:
    """Returns the shares of stored power averages that come nearest to one of `width` at `step`.

    Also gives the error that is left, as a share of the wanted profile's norm.
    """
    t = np.append(steps, step) / step
    g = np.array([_exponent(one) for one in np.append(widths, width)])
    # The profiles' inner products (eq. 151), with the earlier one's end as the upper limit.
    ratio = np.minimum(t[:, None] / t, 1) ** g
    products = np.outer(g + 1, g + 1) * ratio * ratio.T
    products /= (g[:, None] + g + 1) * np.maximum(t[:, None], t)

    shares = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=1e-10)[0]
    shares /= shares.sum()
    gap = np.append(shares, -1)
    return shares, math.sqrt(max(gap @ products @ gap, 0) / products[-1, -1])


def _exponent(width: float) -> float:
    """Returns g, from width² = (g + 1)/((g + 2)²·(g + 3))."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())
