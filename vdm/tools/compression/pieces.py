"""Which pixels are coded together, and how a network of one window's size denoises them.

Bits-back coding needs more bits on the stack to begin a picture than that picture leaves there. So
until the stack can pay for a whole picture, the pictures are cut into pieces, which grow with it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vdm.data import windows
from vdm.diffusion.bound import DdpmLevels, VdmLevels
from vdm.tools.compression.stack import noise

# It takes the values of whole windows, in a row, and one γ.
PredictNoise = Callable[[np.ndarray, float], np.ndarray]


class Piece(NamedTuple):
    picture: int
    top: int
    left: int
    height: int
    width: int

    def of(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        picture, top, left, height, width = self
        return pictures[picture][top : top + height, left : left + width]


class Cutter:
    """Goes through pictures of those sizes. One that is cut is cut into shelves, from the top, and
    each shelf from the left. A file stores only the room of each batch, so this never changes."""

    def __init__(self, sizes: Sequence[Sequence[int]], window: Sequence[int]) -> None:
        self._sizes, self._window = sizes, window
        self._picture = self._top = self._left = self._shelf = 0

    @property
    def is_done(self) -> bool:
        return self._picture == len(self._sizes)

    def take(self, room: int) -> list[Piece]:
        """Returns the next pieces, which have at most as many pixels as `room` windows."""
        pixels, taken = room * self._window[0] * self._window[1], list[Piece]()
        while not self.is_done:
            height, width = self._sizes[self._picture]
            if not self._left:
                square = self._window[0] * math.isqrt(room)
                self._shelf = self._cut(height - self._top, max(square, pixels // width), axis=0)
            length = self._cut(width - self._left, pixels // self._shelf, axis=1)
            if taken and (self._top + self._shelf, self._left + length) != (height, width):
                break  # The next batch has more room, and so needs fewer cuts.
            length = max(length, 1)
            taken.append(Piece(self._picture, self._top, self._left, self._shelf, length))
            pixels -= self._shelf * length
            self._left += length
            if self._left == width:
                self._top, self._left = self._top + self._shelf, 0
            if self._top == height:
                self._picture, self._top = self._picture + 1, 0
        return taken

    def _cut(self, left: int, most: int, axis: int) -> int:
        """Pieces start where windows may, so that the network sees them as it did in training."""
        return left if left <= most else most - most % int(windows.alignment(self._window)[axis])


class Batch:
    """Pieces whose values lie in a row, each piece's by row, column and channel.

    `sizes` are the pieces', and `window_of` has the window that each pixel belongs to.
    """

    def __init__(
        self, pieces: Sequence[Piece], window: Sequence[int], decoder: VdmLevels | DdpmLevels
    ) -> None:
        self._pieces, self.channels, area = pieces, window[2], window[0] * window[1]
        self.sizes = sizes = np.array([piece[3:] for piece in pieces])
        areas, counts = sizes.prod(axis=1), windows.counts(sizes, window).prod(axis=1)
        self._ends, self.values = np.cumsum(areas), int(areas.sum()) * self.channels
        owners = np.repeat(np.arange(len(pieces)), counts)
        numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        start, first, stop = windows.located(numbers, sizes[owners], window)

        rows = start[:, 0, None, None] + np.arange(window[0])[:, None]
        columns = start[:, 1, None, None] + np.arange(window[1])
        places = (self._ends - areas)[owners, None, None] + rows * sizes[owners, 1:, None] + columns
        is_inside = windows.mask(0 * start, sizes[owners] - start, window).reshape(-1, area)
        outside = self._ends[-1] + np.arange(area)
        self._reads = np.where(is_inside, places.reshape(-1, area), outside).ravel()
        own = np.flatnonzero(windows.mask(first - start, stop - start, window))
        self._writes = own[np.argsort(self._reads[own])]
        self.window_of = self._writes // area

        # A sum of four random bytes is nearly normal, and the same on every machine.
        random = noise(area * self.channels).view(np.uint8).reshape(area, self.channels, 4)
        self._outside_noise = (random.sum(axis=-1) - 510.0) / 148
        self._outside = (windows.filling(decoder.count) - (decoder.count - 1) / 2) * decoder.spacing

    def levels(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [piece.of(pictures).ravel() for piece in self._pieces], dtype=np.int64
        )

    def paste(self, levels: np.ndarray, pictures: Sequence[np.ndarray]) -> None:
        parts = np.split(levels, self._ends[:-1] * self.channels)
        for piece, part in zip(self._pieces, parts, strict=True):
            piece.of(pictures)[:] = part.reshape(piece.height, piece.width, -1)

    def predict_noise(self, network: PredictNoise, z: np.ndarray, gamma: float) -> np.ndarray:
        deviation = math.exp(gamma / 2)
        outside = (self._outside + deviation * self._outside_noise) / math.hypot(1, deviation)
        pixels = np.concatenate([z.reshape(-1, self.channels), outside])
        eps = network(pixels.take(self._reads, axis=0).ravel(), gamma)
        return eps.reshape(-1, self.channels).take(self._writes, axis=0).ravel()
