"""An orthonormal DCT of a batch's colours and of its blocks, with the same bits on any machine."""

import numpy as np

from vdm.tools.compression.pieces import Batch

_SIDE = 4
# This is about the principal components of any photograph's colours.
_COLOURS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3.0], [2.0], [6.0]])
# These are cos(π/8) and cos(3π/8) over √2, in roots, which are rounded alike everywhere.
_OUTER, _INNER = np.sqrt((2 + np.sqrt(2) * np.array([1, -1])) / 8)
_FREQUENCIES = np.array(
    [
        [0.5, 0.5, 0.5, 0.5],
        [_OUTER, _INNER, -_INNER, -_OUTER],
        [0.5, -0.5, -0.5, 0.5],
        [_INNER, -_OUTER, _OUTER, -_INNER],
    ]
)


class BlockDct:
    """Each channel has its blocks' values by frequency, and then the pixels that fill no block.

    `windows` has, for each of those two groups, the window that each block or pixel starts in.
    """

    def __init__(self, batch: Batch) -> None:
        blocks, rest, first = [], [], 0
        for height, width in batch.sizes:
            pixels = first + np.arange(height * width).reshape(height, width)
            rows, columns = height // _SIDE, width // _SIDE
            whole = pixels[: rows * _SIDE, : columns * _SIDE].reshape(rows, _SIDE, columns, _SIDE)
            blocks.append(whole.transpose(1, 3, 0, 2).reshape(_SIDE**2, rows * columns))
            rest += [pixels[rows * _SIDE :], pixels[: rows * _SIDE, columns * _SIDE :]]
            first += pixels.size
        in_blocks, others = np.hstack(blocks), np.concatenate(rest, axis=None)
        self._order, self._channels = np.append(in_blocks, others), batch.channels
        self._places, self._count = np.argsort(self._order), in_blocks.shape[1]
        self.windows = (batch.window_of[in_blocks[0]], batch.window_of[others])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        planes = values.reshape(-1, self._channels).T.take(self._order, axis=1)
        return self._turned(planes, _COLOURS, _FREQUENCIES).ravel()

    def inverse(self, values: np.ndarray) -> np.ndarray:
        planes = self._turned(values.reshape(self._channels, -1), _COLOURS.T, _FREQUENCIES.T)
        return planes.T.take(self._places, axis=0).ravel()

    def groups(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two groups, each as [channels, frequencies, blocks]."""
        blocks, rest = np.hsplit(values.reshape(self._channels, -1), [_SIDE**2 * self._count])
        return blocks.reshape(self._channels, _SIDE**2, self._count), rest[:, None]

    def _turned(
        self, planes: np.ndarray, colours: np.ndarray, frequencies: np.ndarray
    ) -> np.ndarray:
        blocks, rest = self.groups(_along(colours, planes, 0) if len(planes) == 3 else planes)
        blocks = blocks.reshape(self._channels, _SIDE, _SIDE, self._count)
        blocks = _along(frequencies, _along(frequencies, blocks, 1), 2)
        return np.hstack([blocks.reshape(self._channels, -1), rest[:, 0]])


def _along(matrix: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
    """Unlike a matrix product, plain sums round alike on every machine."""
    parts = np.moveaxis(values, axis, 0)
    return np.stack([sum(map(np.multiply, row, parts)) for row in matrix], axis)
