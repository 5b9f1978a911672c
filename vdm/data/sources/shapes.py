"""`shapes`: the meshes or the voxels that `data.path` holds."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vdm.data.ingest.entries import Found, Reading
from vdm.data.sources.files import Files
from vdm.errors import UserError
from vdm.geometry.voxels import Voxels
from vdm.io import images

_PREVIEWED, _PREVIEW_PIXELS = 64, 96


class Shapes(Files):
    def __init__(self, data: ConfigDict) -> None:
        from vdm.data.ingest.formats.shapes import VoxelGrid

        if "resolution" not in data:
            raise UserError("data.dataset=shapes is for the tasks of docs/shapes.md.")
        super().__init__(data)
        self.grid = VoxelGrid(
            data.resolution, data.max_voxels, data.features, data.up_axis, data.image_size
        )

    @property
    def description(self) -> str:
        return f"{self._name()} in {self.grid.resolution}³ voxels"

    def previews(self, splits: Sequence[Mapping[str, Any]]) -> Mapping[str, np.ndarray]:
        train = splits[0]
        count = math.isqrt(min(len(train["sizes"]), _PREVIEWED)) ** 2
        fields = (train[name][:count] for name in ("coords", "feats", "sizes"))
        shown = [Voxels(coords[:n], feats[:n]) for coords, feats, n in zip(*fields, strict=True)]
        pictures = np.stack([self.grid.picture(shape, _PREVIEW_PIXELS) for shape in shown])
        captions = train.get("captions", train["names"])[:count].tolist()
        sizes = np.concatenate([split["sizes"][:] for split in splits])
        return {
            "voxels": images.contact_sheet(pictures, captions),
            "sizes": images.histogram(sizes, "voxels", "shapes"),
        }

    def _cache_builder(self) -> Any:
        from vdm.data.ingest.shape_cache import ShapeCacheBuilder

        return ShapeCacheBuilder(
            self.grid, self._reading(), self._splitting(), self._data.max_damaged
        )

    def _read(self, scratch: Path) -> Sequence[Found]:
        from vdm.data.ingest.formats.shapes import found_in

        reading, features = self._reading(), self.grid.features
        return [found_in(path, reading, features) for path in self._paths().values()]

    def _reading(self) -> Reading:
        from vdm.data.ingest.formats.shapes import ShapeReading

        return ShapeReading(**vars(super()._reading()))
