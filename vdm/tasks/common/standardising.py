"""Brings each channel of measurements to mean 0 and deviation 1, and back.

That happens on the host in float64, since a small change in a large value is lost in float32. Only
a portable sampler does it in JAX.

A `Transformer` also lets a channel keep its bounds, its point masses and its heavy tail. A channel
with a point mass, such as rain's zeros, or with a heavy tail is modelled as a latent Gaussian value
whose quantiles are matched to the training data's. Any other stays linear.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict
from scipy.special import ndtr, ndtri

from vdm.data.columns import Lazy, mapped
from vdm.data.layout import Layout
from vdm.data.source import Source
from vdm.errors import UserError
from vdm.io.logs import progress
from vdm.tasks.task import Tree

_VALUES_AT_ONCE = 2**21
_LINEAR, _QUANTILES = "linear", "quantiles"
_LEVELS = ndtr(np.linspace(-4, 4, 49))
_KNOTS, _SNAPS = 64, 5
_PLACES_FITTED, _MOST_VALUES_FITTED = 2**20, 2**24
_LEAST_SHARE, _LEAST_COUNT = 0.01, 10  # of a point mass
# How many deviations of the middle half reach to the 99.9th percentile. A Gaussian has 3.1.
_HEAVY = 5
_FAR, _ENDLESS = 1e6, float(np.finfo(np.float32).max)


def moments(batches: Iterable[np.ndarray], channels: int, what: str) -> tuple[Any, Any]:
    """Returns each channel's mean and deviation in float64, over the values that aren't NaN."""
    count, total, squares = np.zeros((3, channels))
    origin = np.full(channels, np.nan)
    for batch in batches:
        values = np.asarray(batch, float).reshape(-1, channels)
        # Sums about one of its own values lose no digits to a large mean.
        first = values[np.isfinite(values).argmax(axis=0), np.arange(channels)]
        origin = np.where(np.isnan(origin), first, origin)
        shifted = np.nan_to_num(values - origin)
        count += np.isfinite(values).sum(axis=0)
        total += np.einsum("nc->c", shifted)
        squares += np.einsum("nc,nc->c", shifted, shifted)
    if not count.all():
        raise UserError(
            f"Channel {count.argmin()} of the training split's {what} is NaN everywhere, so "
            "there is nothing to learn of it. Remove that channel."
        )
    return origin + total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))


@dataclasses.dataclass(frozen=True)
class Standardiser:
    """Its statistics are named after `field`. The mean is the sum of two rows of float32. A
    constant channel has the scale 0, and so comes back exactly."""

    field: str
    channels: int

    def blank(self) -> Tree:
        mean, scale = jnp.zeros((2, self.channels)), jnp.ones(self.channels)
        return {f"{self.field}_mean": mean, f"{self.field}_scale": scale}

    def fitted(self, column: Lazy) -> Tree:
        """Reads every value, since a channel may be missing or constant nearly everywhere."""
        mean, scale = moments(in_batches(column), self.channels, self.field)
        parts = np.stack([mean, mean - mean.astype(np.float32)]).astype(np.float32)
        return {f"{self.field}_mean": parts, f"{self.field}_scale": scale.astype(np.float32)}

    def forward(self, stats: Tree, values: np.ndarray) -> np.ndarray:
        mean, scale = self._moments(stats)
        return ((values - mean) / np.where(scale > 0, scale, 1)).astype(np.float32)

    def backward(self, stats: Tree, x: np.ndarray) -> np.ndarray:
        mean, scale = self._moments(stats)
        return x * scale + mean

    def _moments(self, stats: Tree) -> tuple[np.ndarray, np.ndarray]:
        mean, scale = (np.asarray(stats[f"{self.field}_{x}"], float) for x in ("mean", "scale"))
        return mean.sum(axis=0), scale


def in_batches(column: Lazy) -> Iterator[np.ndarray]:
    size = max(1, _VALUES_AT_ONCE // math.prod(column.shape[1:]))
    with progress("Fitting", len(column), "examples") as bar:
        for start in range(0, len(column), size):
            yield (batch := column[start : start + size])
            bar.advance(len(batch))


@dataclasses.dataclass(frozen=True)
class Transformer(Standardiser):
    """Standardises what a piecewise linear map makes of each channel.

    Its `knots` are values above their latents, and all 0 for a linear channel. Each of its `snaps`
    is the two ends of an interval, and the value that a draw in there becomes. Both are stored as
    three parts in float32, whose sum is exact.
    """

    names: tuple[str, ...]
    wanted: Mapping[str, Any]

    def blank(self) -> Tree:
        knots, snaps = (jnp.zeros((3, self.channels, *x)) for x in ((2, _KNOTS), (_SNAPS, 3)))
        return super().blank() | {f"{self.field}_knots": knots, f"{self.field}_snaps": snaps}

    def fitted(self, column: Lazy) -> Tree:
        channels = zip(self.names, _some_values(column), strict=True)
        found = [_fitted(name, values, self.wanted.get(name)) for name, values in channels]
        knots, snaps = (_in_parts(np.stack(x)) for x in zip(*found, strict=True))
        stats = {f"{self.field}_knots": knots, f"{self.field}_snaps": snaps}
        return stats | super().fitted(mapped(column, lambda x: self._mapped(stats, x), float))

    def forward(self, stats: Tree, values: np.ndarray) -> np.ndarray:
        return super().forward(stats, self._mapped(stats, values))

    def backward(self, stats: Tree, x: np.ndarray) -> np.ndarray:
        values = self._mapped(stats, super().backward(stats, x), is_inverse=True)
        xp = values.__array_namespace__()
        for low, high, value in self._whole(stats, "snaps").transpose(1, 2, 0):
            values = xp.where((low < values) & (values < high), value, values)
        return values

    def _mapped(self, stats: Tree, values: np.ndarray, is_inverse: bool = False) -> np.ndarray:
        xp = values.__array_namespace__()
        channels = list(xp.moveaxis(xp.asarray(values, float), -1, 0))
        for number, knots in enumerate(self._whole(stats, "knots")):
            if knots.any():
                (given, wanted), x = knots[::-1] if is_inverse else knots, channels[number]
                # The first knot is far away, so float32 can't measure from it.
                slope = (wanted[1] - wanted[0]) / (given[1] - given[0])
                tail = slope * xp.minimum(x - given[1], 0)
                channels[number] = xp.interp(x, given[1:], wanted[1:]) + tail
        return xp.stack(channels, axis=-1)

    def _whole(self, stats: Tree, name: str) -> np.ndarray:
        return np.asarray(stats[f"{self.field}_{name}"], float).sum(axis=0)


def is_fitted_to_fields(data: ConfigDict) -> bool:
    """Says whether a model keeps its channels' transforms and a record of its inputs' gaps."""
    return data.dataset == "arrays" and not data.as_release


def standardiser_for(field: str, layout: Layout, source: Source, data: ConfigDict) -> Standardiser:
    if not is_fitted_to_fields(data) or layout.is_picture or source.layout.is_picture:
        return Standardiser(field, layout.channels)
    wanted = traverse_util.flatten_dict(data.transforms.to_dict(), sep=".")
    names = [name for x in (source.layout, source.input_layout) if x for name in x.channel_names]
    for name, choice in wanted.items():
        if name not in names:
            listed = ", ".join(dict.fromkeys(names))
            raise UserError(f"data.transforms names {name}, but the channels are {listed}.")
        if choice not in (_LINEAR, _QUANTILES) and not _is_range(choice):
            raise UserError(
                f"data.transforms.{name} must be {_LINEAR}, {_QUANTILES}, or a range such as "
                f"0,100 or 0,None, not {choice!r}."
            )
    return Transformer(field, layout.channels, layout.channel_names, wanted)


def bounds_of(values: np.ndarray) -> tuple[float, float]:
    """Returns the bounds that a channel's finite values show.

    Values that never change sign keep it, shares and percentages that come near their top stay
    below it, and a point mass at either end is a bound.
    """
    least, most, masses = values.min(), values.max(), _point_masses(values)
    low, high = 0 if least >= 0 else -math.inf, 0 if most <= 0 else math.inf
    for top in (1, 100):
        if least >= 0 and most <= top and np.sum(values > 0.99 * top) >= _LEAST_COUNT:
            high = top
    return least if least in masses else low, most if most in masses else high


def _point_masses(values: np.ndarray) -> list[float]:
    """Returns 0 if it is common, and either end if it is far more common than its neighbour."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return []
    is_mass = distinct == 0
    is_mass[[0, -1]] |= counts[[0, -1]] > 2 * counts[[1, -2]]
    return distinct[is_mass & (counts >= max(_LEAST_SHARE * len(values), _LEAST_COUNT))].tolist()


def _has_heavy_tail(values: np.ndarray) -> bool:
    least, low, middle, high, most = np.quantile(values, [0.001, 0.25, 0.5, 0.75, 0.999])
    return max(most - middle, middle - least) > _HEAVY * (high - low) / (2 * ndtri(0.75))


def _fitted(name: str, values: np.ndarray, wanted: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a channel's knots and snaps."""
    knots, snaps = np.zeros((2, _KNOTS)), np.zeros((_SNAPS, 3))
    if wanted == _LINEAR or not len(values) or values.min() == values.max():
        return knots, snaps
    low, high = _checked_range(name, wanted, values) if _is_range(wanted) else bounds_of(values)
    low, high = max(low, -_ENDLESS), min(high, _ENDLESS)
    snaps[:2] = (-_ENDLESS, low, low), (high, _ENDLESS, high)
    masses = _point_masses(values)
    if not (masses or wanted == _QUANTILES or _has_heavy_tail(values)):
        return knots, snaps

    distinct, counts = np.unique(values, return_counts=True)
    shares, last = np.cumsum(counts) / len(values), len(distinct) - 1
    chosen = [0, last, *np.searchsorted(shares, _LEVELS)]
    for snap, place in zip(snaps[2:], np.searchsorted(distinct, masses), strict=False):
        # A draw becomes the point mass if it is nearer to that than to either neighbour.
        chosen += (around := [max(place - 1, 0), min(place + 1, last), place])
        snap[:] = (distinct[around] + distinct[place]) / 2
    kept = np.unique(chosen)
    x, y = distinct[kept], ndtri(shares - counts / len(values) / 2)[kept]
    # Beyond the data, each tail goes on in a straight line, and so never explodes.
    slopes = np.abs(x[[0, -1]] - np.interp([y[0] + 1, y[-1] - 1], y, x)).clip(values.std())
    x = np.r_[x[0] - _FAR * slopes[0], x, x[-1] + _FAR * slopes[1]]
    y = np.r_[y[0] - _FAR, y, y[-1] + _FAR]
    return np.pad([x, y], ((0, 0), (0, _KNOTS - len(x))), "edge"), snaps


def _is_range(choice: Any) -> bool:
    is_pair = isinstance(choice, tuple) and len(choice) == 2
    return is_pair and all(x is None or isinstance(x, int | float) for x in choice)


def _checked_range(name: str, wanted: Any, values: np.ndarray) -> tuple[float, float]:
    low = -math.inf if wanted[0] is None else wanted[0]
    high = math.inf if wanted[1] is None else wanted[1]
    if values.min() < low or values.max() > high:
        raise UserError(
            f"data.transforms.{name} is {wanted}, but its training values run from "
            f"{values.min():g} to {values.max():g}. Widen the range, or clip the data."
        )
    return low, high


def _some_values(column: Lazy) -> list[np.ndarray]:
    """Returns each channel's known values at random places, and its least and its greatest."""
    *places, channels = column.shape
    share = min(_PLACES_FITTED, _MOST_VALUES_FITTED / channels) / math.prod(places)
    random, parts, ends = np.random.RandomState(0), [], []
    for batch in in_batches(column):
        values = np.asarray(batch, float).reshape(-1, channels)
        parts.append(values[random.rand(len(values)) < share])
        ends.append([np.fmin.reduce(values), np.fmax.reduce(values)])
    if share < 1:
        every: np.ndarray = np.concatenate(ends)
        parts.append(np.stack([np.fmin.reduce(every), np.fmax.reduce(every)]))
    return [x[np.isfinite(x)] for x in np.concatenate(parts).T]


def _in_parts(values: np.ndarray) -> np.ndarray:
    parts = []
    for _ in range(3):
        parts.append(values.clip(-_ENDLESS, _ENDLESS).astype(np.float32))
        values = values - parts[-1]
    return np.stack(parts)
