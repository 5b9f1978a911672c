"""FD-DINOv2, KID, precision and recall: how far samples are from the data (Stein et al. 2023).

Each set of features is [n, width], and all sums are in float64.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.data import derived
from vdm.data.dataset import Dataset
from vdm.errors import UserError
from vdm.evaluation import distances
from vdm.io.images import to_picture
from vdm.pretrained.dinov2 import ImageEncoder
from vdm.pretrained.hub import Repository

NEIGHBOURS = 3
_ROWS_AT_ONCE = 512


def frechet(a: np.ndarray, b: np.ndarray) -> float:
    """The squared Wasserstein distance between Gaussians with their moments (Heusel et al. 2017).

    With covariances AᵀA and BᵀB, the trace of their product's root is the nuclear norm of A·Bᵀ.
    That needs no root of a matrix, and so holds with fewer examples than features too.
    """
    a, b = a.astype(float), b.astype(float)
    root_a, root_b = (
        np.asarray(np.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, "r")) for x in (a, b)
    )
    shared = np.linalg.norm(root_a @ root_b.T, "nuc")
    spread = np.sum(root_a**2) + np.sum(root_b**2) - 2 * shared
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + spread)


def kernel(a: np.ndarray, b: np.ndarray) -> float:
    """KID: the unbiased squared MMD with the kernel (x·y/width + 1)³ (Bińkowski et al. 2018)."""
    a, b, width = a.astype(float), b.astype(float), a.shape[1]

    def total(x: np.ndarray, y: np.ndarray) -> float:
        return sum(np.sum((x[rows] @ y.T / width + 1) ** 3) for rows in _blocks(x))

    def within(x: np.ndarray) -> float:
        own = np.sum((np.sum(x * x, axis=1) / width + 1) ** 3)
        return (total(x, x) - own) / (len(x) * (len(x) - 1))

    return float(within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b)))


def covered(points: np.ndarray, by: np.ndarray) -> float:
    """The share of `points` that are as near to one of `by` as its third neighbour is.

    For samples by data it is precision, and the other way recall (Kynkäänniemi et al. 2019).
    """
    points, by = points.astype(float), by.astype(float)
    # Each is its own nearest, at place 0.
    radii = np.concatenate(
        [np.partition(_squares(by[rows], by), NEIGHBOURS)[:, NEIGHBOURS] for rows in _blocks(by)]
    )
    inside = [(_squares(points[rows], by) <= radii).any(axis=1) for rows in _blocks(points)]
    return float(np.concatenate(inside).mean())


def _squares(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.maximum(np.sum(x * x, axis=1)[:, None] + np.sum(y * y, axis=1) - 2 * x @ y.T, 0)


def _blocks(x: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(x), _ROWS_AT_ONCE))


class FeatureDistances:
    """Compares images with the data on DINOv2's features. `examples` are the data's side."""

    def __init__(self, config: ConfigDict, dataset: Dataset, levels: int, count: int) -> None:
        """`count` is the number of pictures that it will be given."""
        self._config, self._levels, settings = config, levels, config.distances
        if settings.split not in dataset.splits:
            raise UserError(f"distances.split is {settings.split}, but the data has none.")
        self.examples = dataset.splits[settings.split].shuffled(settings.data_count)
        if "images" not in self.examples.columns:
            raise UserError("Distances are between images, and the data has none.")
        if min(count, len(self.examples)) <= distances.NEIGHBOURS:
            raise UserError(
                f"Distances need {distances.NEIGHBOURS + 1} pictures or more on each side. There "
                f"are {count} samples (distances.count) and {len(self.examples)} examples."
            )
        repository = Repository(settings.encoder, "distances.encoder")
        self._encoder = ImageEncoder(repository, settings.image_size)
        self._made_by = (repository.digest, settings.image_size, levels)
        self.subject: dict[str, Any] = {
            "distance_samples": count,
            "distance_examples": len(self.examples),
            "distance_split": settings.split,
            "distance_encoder": f"{settings.encoder} at {settings.image_size} pixels",
        }

    def __call__(self, batches: Iterable[np.ndarray]) -> dict[str, float]:
        """Returns the distances between these batches of images and the data."""
        real, drawn = self._real, np.concatenate([self._features(batch) for batch in batches])
        return {
            "fd_dinov2": distances.frechet(drawn, real),
            "kid_dinov2": distances.kernel(drawn, real),
            "precision_dinov2": distances.covered(drawn, by=real),
            "recall_dinov2": distances.covered(real, by=drawn),
        }

    def _features(self, images: np.ndarray) -> np.ndarray:
        return self._encoder(to_picture(images, self._levels))[:, 0].copy()

    @functools.cached_property
    def _real(self) -> np.ndarray:
        split, images = self.examples, self.examples.column("images")
        spec = jax.ShapeDtypeStruct(self._encoder.shape[1:], np.float32)
        column = derived.cached(
            self._config.data,
            split,
            "images",
            spec,
            self._made_by,
            lambda i: self._features(images[i]),
        )
        return column[split.rows]
