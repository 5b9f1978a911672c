"""An entry of the cache whose pictures keep their sizes.

They are stored in square blocks, so that a window takes a few short reads, also from a bucket.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from vdm.data.stored import Stored
from vdm.data.windows import WholePictures
from vdm.io.logs import log
from vdm.prepare.files.building import PIXELS, SIZES, ImageBuilder, StreamedImages, Table

_BLOCK = 32
_Read = Callable[[int, np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class WindowBuilder(ImageBuilder):
    window: tuple[int, ...] = dataclasses.field(repr=False)  # One entry serves every size of it.

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (_BLOCK, _BLOCK, self.target.shape[-1])

    def as_rows(self, image: np.ndarray) -> np.ndarray:
        height, width, channels = image.shape
        filled = np.pad(image, ((0, -height % _BLOCK), (0, -width % _BLOCK), (0, 0)))
        return filled.reshape(len(filled) // _BLOCK, _BLOCK, -1, _BLOCK, channels).swapaxes(1, 2)

    def columns(
        self, stored: Stored, table: Table, split: str, slots: np.ndarray
    ) -> dict[str, Any]:
        sizes, summary = stored.array(SIZES), stored.summary
        if summary["is_streamed"] and split == "train":
            log.warning(
                "The pictures don't fit into the cache, so a whole one is decoded for each window, "
                "which is slow. Raise data.cache_gb, or shrink them with data.image_size."
            )
        read = self._from_files(table) if summary["is_streamed"] else self._from(stored, sizes)
        pictures = WholePictures(sizes, read, self.window, self.target.levels)
        fingerprint = summary["fingerprints"][split]
        return pictures.columns(slots, fingerprint=fingerprint, is_in_bucket=stored.is_in_bucket)

    def _from(self, stored: Stored, sizes: np.ndarray) -> _Read:
        blocks, grids = stored.rows(PIXELS, self.target.dtype, self.row_shape), -(-sizes // _BLOCK)
        firsts = np.cumsum(grids.prod(axis=1)) - grids.prod(axis=1)

        def read(number: int, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
            rows, columns = map(np.arange, first // _BLOCK, -(-stop // _BLOCK))
            found = blocks(firsts[number] + rows[:, None] * grids[number, 1] + columns)
            joined = found.swapaxes(1, 2).reshape(len(rows) * _BLOCK, len(columns) * _BLOCK, -1)
            return joined[*map(slice, first % _BLOCK, first % _BLOCK + stop - first)]

        return read

    def _from_files(self, table: Table) -> _Read:
        images = StreamedImages(table, self.target)
        # An evaluation reads a picture's windows one after another.
        whole = functools.lru_cache(1)(lambda number: images(np.array([number]))[0])
        return lambda number, first, stop: whole(number)[*map(slice, first, stop)]
