"""Pictures of any size, for a network that takes windows of one size.

The windows that cover a picture overlap, and each pixel belongs to the one in which it lies
deepest. Taking each pixel's ε̂ from that window makes one denoiser of the whole picture. Its bound
is a sum over the windows, so each window is scored as an example, on the pixels that belong to it.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vdm.data.columns import DRAW_BITS, Lazy, Values, drawn_slots
from vdm.data.dataset import Field, Split

SCORED = "scored"  # The field that says which of a window's pixels count.
# A JPEG leaves its trace in blocks of this size, which a network can use only if it knows where
# they lie. Compressed files depend on it.
_BLOCK = 8


def alignment(window: Sequence[int]) -> np.ndarray:
    """Returns, for each axis, what windows start at a multiple of. They overlap by as much."""
    return np.clip(np.array(window[:2]) // 4, 1, _BLOCK)


def counts(sizes: Any, window: Sequence[int]) -> np.ndarray:
    """Returns how many windows cover each length in `sizes`, which is […, 2]."""
    return 1 + -(-_last_start(sizes, window) // _stride(window))


def _stride(window: Sequence[int]) -> np.ndarray:
    return np.maximum(window[:2] // alignment(window) - 1, 1) * alignment(window)


def _last_start(sizes: Any, window: Sequence[int]) -> np.ndarray:
    """The last window may reach past the picture's edge."""
    return -(-np.maximum(sizes - np.array(window[:2]), 0) // alignment(window)) * alignment(window)


def located(numbers: np.ndarray, sizes: np.ndarray, window: Sequence[int]) -> np.ndarray:
    """Returns where windows start, and where their own pixels start and stop, as [3, n, 2].

    Each window has its number within its picture, row by row, and that picture's size.
    """
    count, lengths = counts(sizes, window), np.array(window[:2])
    place = np.stack(np.divmod(numbers, count[..., 1]), axis=-1)

    def start(place: np.ndarray) -> np.ndarray:
        return np.minimum(place * _stride(window), _last_start(sizes, window))

    def border(place: np.ndarray) -> np.ndarray:
        middle = (start(place - 1) + lengths + start(place)) // 2
        return np.where(place == 0, 0, np.where(place == count, sizes, middle))

    return np.stack([start(place), border(place), border(place + 1)])


def mask(first: np.ndarray, stop: np.ndarray, window: Sequence[int]) -> np.ndarray:
    """Returns [n, height, width, 1], which is true between those corners of each window."""
    rows, columns = (
        (first[:, axis, None] <= places) & (places < stop[:, axis, None])
        for axis, places in enumerate(map(np.arange, window[:2]))
    )
    return (rows[:, :, None] & columns[:, None])[..., None]


def filling(levels: int) -> int:
    """Returns the level of a window that reaches past its picture. A copy of the picture's edge
    would show the network those values twice, and the bound would be none."""
    return levels // 2


@dataclasses.dataclass(frozen=True)
class WholePictures:
    """Pictures of their own `sizes`, which are [n, 2].

    Attributes:
      read: Takes a picture's number and two corners within it, and returns those pixels.
      window: The height, the width and the channels of an example.
    """

    sizes: np.ndarray
    read: Callable[[int, np.ndarray, np.ndarray], np.ndarray]
    window: tuple[int, ...]
    levels: int

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray], window: tuple[int, ...], levels: int) -> Any:
        def read(number: int, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
            return arrays[number][first[0] : stop[0], first[1] : stop[1]]

        return cls(np.array([x.shape[:2] for x in arrays]), read, window, levels)

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.levels - 1)

    def __getitem__(self, number: int) -> np.ndarray:
        return self.read(number, np.zeros(2, int), self.sizes[number])

    def windows(self, numbers: np.ndarray, starts: np.ndarray) -> np.ndarray:
        found = np.full((len(numbers), *self.window), filling(self.levels), self.dtype)
        stops = np.minimum(starts + self.window[:2], self.sizes[numbers])
        for window, number, start, stop in zip(found, numbers, starts, stops, strict=True):
            height, width = stop - start
            window[:height, :width] = self.read(number, start, stop)
        return found

    def columns(self, numbers: np.ndarray, **more: Any) -> dict[str, Lazy]:
        """Returns a row for each of those pictures: its middle, or in training any window of it.

        `more` are the other fields of the column `images`.
        """
        bits = DRAW_BITS // 2

        def drawn(slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            numbers, draws = np.divmod(slots, 1 << DRAW_BITS)
            uniforms = np.stack(np.divmod(draws, 1 << bits), axis=-1) / 2**bits
            step = alignment(self.window)
            places = _last_start(self.sizes[numbers], self.window) // step + 1
            return numbers, ((uniforms + 0.5) % 1 * places).astype(int) * step

        def images(slots: np.ndarray) -> np.ndarray:
            return self.windows(*drawn(slots))

        def scored(slots: np.ndarray) -> np.ndarray:
            numbers, starts = drawn(slots)
            return mask(0 * starts, self.sizes[numbers] - starts, self.window)

        slots, choices = (x[numbers] for x in drawn_slots(len(self.sizes)))
        of_sizes = hashlib.sha256(self.sizes[numbers].astype("<i8").tobytes()).hexdigest()
        return {
            "images": _Windows(
                images, slots, self.window, self.dtype, choices=choices, pictures=self, **more
            ),
            SCORED: Lazy(scored, slots, *scored_field(self.window), of_sizes, choices),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Windows(Lazy):
    pictures: WholePictures


def scored_field(window: Sequence[int]) -> Field:
    return Field((*window[:2], 1), np.dtype(bool))


def has_whole_pictures(split: Split) -> bool:
    return isinstance(split.columns.get("images"), _Windows)


class Cover:
    """All the windows of a split's whole pictures, in the pictures' order.

    Attributes:
      sizes, counts: Each picture's height and width, and the number of its windows.
      split: Has a row for each window.
    """

    def __init__(self, pictures: Split) -> None:
        column: Any = pictures.columns["images"]
        self._whole, self._numbers = column.pictures, column.slots[pictures.rows] >> DRAW_BITS
        window, self.sizes = self._whole.window, self._whole.sizes[self._numbers]
        self.counts = counts(self.sizes, window).prod(axis=1)
        self._firsts, rows = np.cumsum(self.counts) - self.counts, np.arange(self.counts.sum())

        def images(rows: np.ndarray) -> np.ndarray:
            return self._whole.windows(self._numbers[self.owners(rows)], self.located(rows)[0])

        def scored(rows: np.ndarray) -> np.ndarray:
            start, first, stop = self.located(rows)
            return mask(first - start, stop - start, window)

        def of_owners(column: Lazy) -> Lazy:
            return Lazy(lambda x: column[self.owners(x)], rows, column.row_shape, column.dtype)

        columns: dict[str, Any] = {name: of_owners(pictures.column(name)) for name in pictures.spec}
        columns["images"] = Lazy(images, rows, window, column.dtype)
        columns[SCORED] = Lazy(scored, rows, *scored_field(window))
        spec = {**pictures.spec, SCORED: scored_field(window)}
        self.split = Split(columns, rows, spec, pictures.fingerprint)

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """Returns the picture that each window is of."""
        return np.searchsorted(self._firsts, rows, side="right") - 1

    def located(self, rows: np.ndarray) -> np.ndarray:
        owners = self.owners(rows)
        return located(rows - self._firsts[owners], self.sizes[owners], self._whole.window)

    def picture(self, number: int) -> np.ndarray:
        return self._whole[self._numbers[number]]


def covered(split: Split) -> Split:
    """Returns the examples whose losses add up to the split's. Mostly those are its own."""
    return Cover(split).split if has_whole_pictures(split) else split


def pixels_in(images: Values) -> int:
    """Returns how many pixels a column of images has, which may be of whole pictures."""
    if isinstance(images, _Windows):
        return int(images.pictures.sizes[images.slots >> DRAW_BITS].prod(axis=1).sum())
    return math.prod(images.shape[:-1])
