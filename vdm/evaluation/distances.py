"""FD-DINOv2, FID and their kin: distances between the features of samples and of the data.

A set of features is [n, width]. All sums are in float64.
"""

import functools
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict
from scipy import special

from vdm.data.cache import cached
from vdm.data.dataset import Dataset
from vdm.errors import UserError
from vdm.evaluation.base import Evaluation, Setup
from vdm.evaluation.copies import Copies
from vdm.evaluation.sampling import sample_steps
from vdm.io import storage
from vdm.io.images import to_picture
from vdm.pretrained import inception
from vdm.pretrained.dinov2 import ImageEncoder
from vdm.pretrained.hub import Repository
from vdm.tasks.task import Variables

NEIGHBOURS, _MOST_FOR_NEIGHBOURS = 5, 10_000
_ROWS_AT_ONCE, _SCORE_PARTS = 512, 10
_POSITION_OFFSET = 0.1  # That of DINOv2's own code, which dgm-eval runs.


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


class Distances:
    """Compares the data with samples that have the data's own labels or captions."""

    settings = ("distances.", "sample.")

    def __init__(self, setup: Setup) -> None:
        config, count = setup.config, setup.config.distances.count
        self._distances = FeatureDistances(config, setup.dataset, setup.task.source.levels, count)
        self._sampler = setup.sampler.like(count, self._distances.examples)
        self._seed = config.sample.seed
        keys = () if hasattr(setup.task, "generate") else ("sampler", "guidance")
        how = {key: config.sample[key] for key in keys if key in config.sample}
        self._subject = how | {"sample_steps": sample_steps(config, setup.task)}

    def add_to(self, found: Evaluation, variables: Variables) -> None:
        self._distances.add_to(found, self._sampler(variables, self._seed))
        found.subject |= self._subject


class FeatureDistances:
    """FD-DINOv2, FID and the other distances between pictures' features and the data's.

    `examples` are the data's side.
    """

    def __init__(self, config: ConfigDict, dataset: Dataset, levels: int, count: int) -> None:
        """`count` is the number of pictures that it will be given."""
        self._config, self._levels, settings = config, levels, config.distances
        if settings.split not in dataset.splits:
            raise UserError(f"distances.split is {settings.split}, but the data has none.")
        self.examples = dataset.splits[settings.split].shuffled(settings.data_count)
        if "images" not in self.examples.columns:
            raise UserError("Distances are between images, and the data has none.")
        if min(count, len(self.examples)) <= NEIGHBOURS:
            raise UserError(
                f"Distances need {NEIGHBOURS + 1} pictures or more on each side. There "
                f"are {count} samples (distances.count) and {len(self.examples)} examples."
            )
        self._subject: dict[str, Any] = {
            "distance_samples": count,
            "distance_examples": len(self.examples),
            "distance_split": settings.split,
        }
        self._dinov2 = self._inception = self._reference = None
        self._encoders: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        if settings.encoder:
            repository = Repository(settings.encoder, "distances.encoder")
            self._dinov2 = dinov2 = ImageEncoder(repository, settings.image_size, _POSITION_OFFSET)
            self._encoders["dinov2"] = lambda x: dinov2(x)[:, 0].copy()
            self._subject["distance_encoder"] = (
                f"{settings.encoder} at {settings.image_size} pixels"
            )
            self._subject["distance_protocol"] = "dgm-eval"
        if settings.inception:
            self._inception = inception.Inception(settings.inception, "distances.inception")
            self._encoders["inception"] = self._inception
            self._subject["fid_protocol"] = f"torch-fidelity, weights {self._inception.digest[:8]}"
        if settings.reference:
            self._reference = _read_reference(Path(settings.reference), bool(settings.inception))
            digest = storage.digest(Path(settings.reference))[:8]
            self._subject["fid_reference"] = f"{Path(settings.reference).name} ({digest})"
        self._copies = Copies(dataset.splits["train"], levels)

    def add_to(self, found: Evaluation, batches: Iterable[np.ndarray]) -> None:
        features, kept = {name: list[np.ndarray]() for name in self._encoders}, list[np.ndarray]()
        for batch in batches:
            for name, encode in self._encoders.items():
                features[name].append(encode(to_picture(batch, self._levels)))
            if sum(len(x) for x in kept) < _MOST_FOR_NEIGHBOURS:
                kept.append(batch)

        found.subject |= self._subject
        if self._dinov2:
            ours, real = np.concatenate(features["dinov2"]), self._real_dinov2
            figures = {"fd": frechet(ours, real), "kid": kernel(ours, real)}
            figures |= by_neighbours(ours[:_MOST_FOR_NEIGHBOURS], real[:_MOST_FOR_NEIGHBOURS])
            found.add({f"{name}_dinov2": value for name, value in figures.items()})
        if self._inception:
            ours = np.concatenate(features["inception"])
            found.add({"fid": frechet(ours, self._real_inception)})
            found.add({"inception_score": inception_score(self._inception.logits(ours))})
        self._copies.add_to(found, np.concatenate(kept))

    @functools.cached_property
    def _real_dinov2(self) -> np.ndarray:
        assert self._dinov2 is not None
        made_by = (self._dinov2.digest, self._dinov2.size, _POSITION_OFFSET)
        return self._of_data(self._encoders["dinov2"], self._dinov2.shape[1], made_by)

    @functools.cached_property
    def _real_inception(self) -> Gaussian:
        assert self._inception is not None
        own = (self._inception, inception.WIDTH, self._inception.digest)
        return self._reference or Gaussian.fitted(self._of_data(*own))

    def _of_data(self, encode: Callable[..., np.ndarray], width: int, made_by: Any) -> np.ndarray:
        split, images = self.examples, self.examples.column("images")

        def compute(rows: np.ndarray) -> np.ndarray:
            return encode(to_picture(images[rows], self._levels))

        how = (jax.ShapeDtypeStruct((width,), np.float32), (made_by, self._levels), compute)
        return cached(self._config.data, split, "images", *how)[split.rows]


def _read_reference(path: Path, has_inception: bool) -> Gaussian:
    """Reads the statistics that ADM's evaluator and EDM publish."""
    if not has_inception:
        raise UserError("distances.reference is for FID, and so needs distances.inception.")
    try:
        with np.load(path) as stored:
            mean, covariance = stored["mu"], stored["sigma"]
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} must be an .npz file with `mu` and `sigma`: {error}") from error
    if (mean.shape, covariance.shape) != ((inception.WIDTH,), (inception.WIDTH,) * 2):
        raise UserError(
            f"{path} has mu of {mean.shape}, but Inception has {inception.WIDTH} features."
        )
    return Gaussian.of_moments(mean, covariance)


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
