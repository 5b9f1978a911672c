"""Surface voxels: from a mesh, and back to one of cubes."""

from typing import NamedTuple

import numpy as np

from vdm.geometry.mesh import Mesh

MESH_FEATURES = 6  # colour and normal
_POINTS_PER_SIDE = 4
# In voxels. Modelled faces often lie on a boundary, where rounding would choose their side.
_NUDGE = 1.3e-3


class Voxels(NamedTuple):
    """One shape. From a mesh, its features are sRGB from 0 to 1, and then the mean normal."""

    coords: np.ndarray  # [voxels, 3] whole numbers: x, y (up) and z
    feats: np.ndarray  # [voxels, features]

    def in_order(self) -> "Voxels":
        order = np.lexsort(self.coords.T[::-1])
        return Voxels(self.coords[order], self.feats[order])


def voxelised(mesh: Mesh, resolution: int) -> Voxels:
    """Features are means over the surface within each voxel."""
    grid, normals, parts = (resolution,) * 3, mesh.normals(), []
    for points in mesh.points(1 / (_POINTS_PER_SIDE * resolution)):
        cells = np.floor((points.at(mesh.corners) + 0.5) * resolution + _NUDGE).astype(int)
        values = np.column_stack([mesh.colours(points), normals[points.faces], np.ones(len(cells))])
        codes = np.ravel_multi_index(tuple(cells.T), grid, "clip")
        parts.append(_sums(codes, values * points.areas[:, None]))
    codes, sums = _sums(*map(np.concatenate, zip(*parts, strict=True)))
    feats = (sums[:, :-1] / sums[:, -1:]).astype(np.float32)
    return Voxels(np.stack(np.unravel_index(codes, grid), axis=1), feats)


def _sums(codes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, number = np.unique(codes, return_inverse=True)
    return distinct, np.stack([np.bincount(number, channel) for channel in values.T], axis=1)


def colours(voxels: Voxels, are_colours: bool) -> np.ndarray:
    """Returns the colours to show voxels in.

    Features that aren't colours are shown by their first three, and voxels without features by
    their height.
    """
    if are_colours and voxels.feats.size:
        return voxels.feats[:, :3].clip(0, 1)
    if not voxels.feats.size:
        height = voxels.coords[:, 1:2] - voxels.coords[:, 1].min()
        return np.array([0.35, 0.5, 0.75]) + 0.25 * height / max(height.max(), 1)
    shown = voxels.feats[:, np.arange(3) % voxels.feats.shape[1]]
    return 0.5 + np.tanh((shown - shown.mean(0)) / (2 * shown.std(0) + 1e-9)) / 2


def cubes(coords: np.ndarray, tints: np.ndarray, resolution: int) -> Mesh:
    """Returns a mesh of the voxels' sides that no neighbour hides, facing outward."""
    is_filled = np.zeros((resolution + 2,) * 3, bool)
    is_filled[*(coords + 1).T] = True
    corners, owners = [], []
    for axis in range(3):
        outward, u, v = np.roll(np.eye(3, dtype=int), -axis, axis=0)
        halves = np.array([[0 * u, u, u + v], [0 * u, u + v, v]])
        for step, side in ((outward, halves + outward), (-outward, halves[:, ::-1])):
            (exposed,) = np.nonzero(~is_filled[*(coords + 1 + step).T])
            corners.append((coords[exposed, None, None] + side).reshape(-1, 3, 3))
            owners.append(exposed.repeat(2))
    by_corner = tints[np.concatenate(owners), None].repeat(3, axis=1)
    return Mesh(np.concatenate(corners) / resolution - 0.5, by_corner)


def occupancy(coords: np.ndarray, resolution: int) -> np.ndarray:
    grid = np.zeros((resolution,) * 3, np.uint8)
    grid[*coords.T] = 1
    return grid
