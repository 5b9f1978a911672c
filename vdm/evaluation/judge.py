"""Compares pictures with the data, on DINOv2's features (Stein et al. 2023)."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from vdm.data import derived
from vdm.data.dataset import Dataset
from vdm.errors import UserError
from vdm.evaluation import distances
from vdm.images import to_picture
from vdm.pretrained.dinov2 import ImageEncoder
from vdm.pretrained.hub import Repository


class Judge:
    """`examples` are those of the data that it compares with."""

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
        """Of batches of levels."""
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
