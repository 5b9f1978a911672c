"""Distances between two sets of features, each of [n, width]. All sums are in float64."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

NEIGHBOURS = 5
_ROWS_AT_ONCE, _SCORE_PARTS = 512, 10


class Gaussian(NamedTuple):
    """Its covariance is rootᵀ·root."""

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def fitted(cls, x: np.ndarray) -> "Gaussian":
        mean = x.mean(axis=0, dtype=float)
        return cls(mean, np.asarray(np.linalg.qr((x - mean) / (len(x) - 1) ** 0.5, "r")))

    @classmethod
    def of_moments(cls, mean: np.ndarray, covariance: np.ndarray) -> "Gaussian":
        powers, basis = np.linalg.eigh(covariance.astype(float))
        return cls(mean.astype(float), (basis * np.sqrt(powers.clip(0))).T)


def frechet(a: np.ndarray, b: np.ndarray | Gaussian) -> float:
    """Returns the Fréchet distance of Heusel et al. (2017).

    It is the squared Wasserstein distance between Gaussians with the two sets' moments.

    With covariances AᵀA and BᵀB, the trace of their product's root is the nuclear norm of A·Bᵀ.
    That needs no root of a matrix, and so holds with fewer examples than features too.
    """
    first, second = Gaussian.fitted(a), b if isinstance(b, Gaussian) else Gaussian.fitted(b)
    shared = np.linalg.norm(first.root @ second.root.T, "nuc")
    spread = np.sum(first.root**2) + np.sum(second.root**2) - 2 * shared
    return float(np.sum((first.mean - second.mean) ** 2) + spread)


def kernel(a: np.ndarray, b: np.ndarray) -> float:
    """Returns KID, the unbiased squared MMD with the kernel (x·y/width + 1)³.

    It is from Bińkowski et al. (2018).
    """
    a, b, width = a.astype(float), b.astype(float), a.shape[1]

    def total(x: np.ndarray, y: np.ndarray) -> float:
        return sum(np.sum((x[rows] @ y.T / width + 1) ** 3) for rows in _blocks(x))

    def within(x: np.ndarray) -> float:
        own = np.sum((np.sum(x * x, axis=1) / width + 1) ** 3)
        return (total(x, x) - own) / (len(x) * (len(x) - 1))

    return float(within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b)))


def by_neighbours(drawn: np.ndarray, real: np.ndarray) -> dict[str, float]:
    """Returns precision and recall (Kynkäänniemi et al. 2019), and density and coverage (Naeem et
    al. 2020). Each point has a ball that reaches to its fifth neighbour in its own set."""
    drawn, real = drawn.astype(float), real.astype(float)
    of_drawn, of_real = _radii(drawn), _radii(real)
    balls, is_covered, is_recalled = [], np.zeros(len(real), bool), np.zeros(len(real), bool)
    for rows in _blocks(drawn):
        squares = _squares(drawn[rows], real)
        balls.append((squares < of_real).sum(axis=1))
        is_covered |= (squares < of_real).any(axis=0)
        is_recalled |= (squares < of_drawn[rows, None]).any(axis=0)
    counts = np.concatenate(balls)
    figures = {"precision": counts > 0, "recall": is_recalled}
    figures |= {"density": counts / NEIGHBOURS, "coverage": is_covered}
    return {name: float(x.mean()) for name, x in figures.items()}


def inception_score(logits: np.ndarray) -> float:
    """Returns exp(mean KL(p(y|x) ‖ p(y))), averaged over ten parts (Salimans et al. 2016).

    They are shuffled first, since a folder's pictures may be sorted by class.
    """
    odds = special.softmax(np.random.default_rng(0).permutation(logits.astype(float)), axis=1)
    parts = np.array_split(odds, min(_SCORE_PARTS, len(odds)))
    return float(np.mean([np.exp(special.rel_entr(x, x.mean(0)).sum(1).mean()) for x in parts]))


def _radii(x: np.ndarray) -> np.ndarray:
    """Returns their squares. Each point is its own nearest, at place 0."""
    each = (np.partition(_squares(x[rows], x), NEIGHBOURS)[:, NEIGHBOURS] for rows in _blocks(x))
    return np.concatenate(list(each))


def _squares(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.maximum(np.sum(x * x, axis=1)[:, None] + np.sum(y * y, axis=1) - 2 * x @ y.T, 0)


def _blocks(x: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(x), _ROWS_AT_ONCE))
