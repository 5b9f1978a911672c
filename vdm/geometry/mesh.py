"""Coloured triangles, and points that cover them."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MOST_POINTS, _POINTS_AT_ONCE = 2e8, 2**18


class Points(NamedTuple):
    faces: np.ndarray  # [n]
    weights: np.ndarray  # [n, 3], of the face's corners
    areas: np.ndarray  # [n], which add up to the mesh's

    def at(self, by_corner: np.ndarray) -> np.ndarray:
        """Interpolates [faces, 3, channels]."""
        return np.einsum("nk,nkc->nc", self.weights, by_corner[self.faces])

    def take(self, rows: np.ndarray) -> "Points":
        return Points(*(field[rows] for field in self))


class Texture(NamedTuple):
    first_face: int
    uv: np.ndarray  # [its faces, 3, 2], from the lower left
    picture: np.ndarray  # uint8 [height, width, 3], which repeats


@dataclasses.dataclass(frozen=True)
class Mesh:
    """Corners and their sRGB tints from 0 to 1 are [faces, 3, 3]. Textures multiply the tints."""

    corners: np.ndarray
    tints: np.ndarray
    textures: tuple[Texture, ...] = ()

    def area_vectors(self) -> np.ndarray:
        """Returns each face's normal, times its area."""
        first, second, third = self.corners.swapaxes(0, 1)
        return np.cross(second - first, third - first) / 2

    def normals(self) -> np.ndarray:
        vectors = self.area_vectors()
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)

    def colours(self, points: Points) -> np.ndarray:
        colours = points.at(self.tints)
        for first, uv, picture in self.textures:
            (rows,) = np.nonzero((first <= points.faces) & (points.faces < first + len(uv)))
            own = points.take(rows)
            u, v = own._replace(faces=own.faces - first).at(uv).T
            height, width, _ = picture.shape
            y, x = np.floor([(1 - v) * height, u * width]).astype(int)
            colours[rows] *= picture[y % height, x % width] / 255
        return colours

    def points(self, spacing: float) -> Iterator[Points]:
        """Yields points on the surface, in rows along each face's longest edge.

        A sliver is thus covered from end to end.
        """
        opposite = np.roll(self.corners, 1, axis=1) - np.roll(self.corners, -1, axis=1)
        lengths = np.linalg.norm(opposite, axis=2)
        apex, base = lengths.argmax(axis=1), lengths.max(axis=1)
        area = np.linalg.norm(self.area_vectors(), axis=1)
        spacing = max(spacing, np.sqrt(2 * area.sum() / _MOST_POINTS), base.sum() / _MOST_POINTS)
        columns = np.ceil(base / spacing).astype(int)
        rows = np.ceil(2 * area / np.maximum(base, 1e-30) / spacing).astype(int)

        counts = rows * columns
        ends = counts.cumsum()
        for start in range(0, ends[-1], _POINTS_AT_ONCE):
            number = np.arange(start, min(start + _POINTS_AT_ONCE, ends[-1]))
            faces = np.searchsorted(ends, number, side="right")
            high, wide = rows[faces], columns[faces]
            row, column = np.divmod(number - (ends - counts)[faces], wide)
            up, along = (row + 0.02) / high, (column + 0.5) / wide
            from_apex = np.stack([up, (1 - up) * along, (1 - up) * (1 - along)], axis=1)
            weights = np.take_along_axis(from_apex, (np.arange(3) - apex[faces, None]) % 3, axis=1)
            yield Points(faces, weights, area[faces] * (2 * (high - row) - 1) / (high**2 * wide))
