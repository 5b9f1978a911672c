"""A picture of a mesh, without a GPU or a display: the nearest of its points in each pixel."""

import dataclasses

import numpy as np
from scipy.spatial.transform import Rotation

from vdm.geometry.mesh import Mesh

_CAMERA = Rotation.from_euler("yx", (-35, 25), degrees=True).as_matrix()
_LIGHT = np.array([0.25, 0.8, 0.545])
_FILLED_SHARE, _LARGEST_OVERSAMPLED = 0.92, 256


def render(mesh: Mesh, size: int) -> np.ndarray:
    """Returns the mesh as uint8 [size, size, 3] on white, from the front, the right and above."""
    factor = 2 if size <= _LARGEST_OVERSAMPLED else 1
    side, seen = size * factor, mesh.corners @ _CAMERA.T
    low, high = seen.min(axis=(0, 1)), seen.max(axis=(0, 1))
    scale = _FILLED_SHARE * side / (high - low)[:2].max()
    in_pixels = dataclasses.replace(mesh, corners=(seen - (low + high) / 2) * scale + side / 2)
    # Lit from both sides, since an open mesh shows its back.
    light = 0.5 + 0.45 * np.abs(mesh.normals() @ _LIGHT)
    nearest, picture = np.full(side**2, -np.inf), np.ones((side**2, 3))
    for points in in_pixels.points(spacing=0.7):
        x, y, depth = points.at(in_pixels.corners).T
        pixel = (side - 1 - y.astype(int)) * side + x.astype(int)
        np.maximum.at(nearest, pixel, depth)
        (rows,) = np.nonzero(depth == nearest[pixel])
        visible = points.take(rows)
        picture[pixel[rows]] = mesh.colours(visible) * light[visible.faces, None]
    means = picture.reshape(size, factor, size, factor, 3).mean(axis=(1, 3))
    return np.rint(255 * means).astype(np.uint8)
