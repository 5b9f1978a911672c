"""How far apart two sets of features are. Each is [n, width], and all sums are in float64."""

from collections.abc import Iterator

import numpy as np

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
