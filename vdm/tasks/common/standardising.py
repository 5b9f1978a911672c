"""Brings each channel of measurements to mean 0 and deviation 1, and back.

That happens on the host in float64, since a small change in a large value is lost in float32.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from vdm.data.columns import Lazy
from vdm.errors import UserError
from vdm.io.progress import progress
from vdm.tasks.task import Tree

_VALUES_AT_ONCE = 2**21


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
        count, total, squares = np.zeros((3, self.channels))
        origin = np.full(self.channels, np.nan)
        for part in in_batches(column):
            values = np.asarray(part, float).reshape(-1, self.channels)
            # Sums about one of its own values lose no digits to a large mean.
            first = values[np.isfinite(values).argmax(axis=0), np.arange(self.channels)]
            origin = np.where(np.isnan(origin), first, origin)
            shifted = np.nan_to_num(values - origin)
            count += np.isfinite(values).sum(axis=0)
            total += np.einsum("nc->c", shifted)
            squares += np.einsum("nc,nc->c", shifted, shifted)
        for channel in np.flatnonzero(count == 0):
            raise UserError(
                f"Channel {channel} of the training split's {self.field} is NaN everywhere, so "
                "there is nothing to learn of it. Remove that channel."
            )
        mean = origin + total / count
        scale = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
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
