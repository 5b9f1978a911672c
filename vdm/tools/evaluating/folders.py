"""Evaluates a folder of pictures: each one's bound, or their distance from the data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vdm.data import held_out
from vdm.data.dataset import checked_split
from vdm.data.windows import WholePictures
from vdm.errors import UserError
from vdm.evaluation.base import Evaluation
from vdm.evaluation.cache import EvaluationCache, scored_by
from vdm.evaluation.checkpoints import keep
from vdm.evaluation.distances import FeatureDistances
from vdm.evaluation.likelihoods import Likelihoods
from vdm.io.logs import log, progress
from vdm.io.storage import AnyPath
from vdm.model import Model
from vdm.prepare import build_source, load_dataset
from vdm.prepare.given import read_pictures, usable
from vdm.runtime import hosts
from vdm.tasks.protocols import with_density
from vdm.tasks.task import digest, image_spec, require_pictures

_PICTURES_AT_ONCE = 64


def score(model: Model, folder: Path, evals: AnyPath) -> dict[str, Any]:
    """Scores each image. That needs none of the model's own data."""
    config, task = model.config, with_density(model._task, "Scoring a folder")
    require_pictures(task.source, "Scoring a folder")
    source, data = task.source, config.data
    size = (data.image_size, data.image_width or data.image_size)
    shape = (*size, source.image_shape[-1]) if source.has_whole_pictures else source.image_shape
    given = usable(folder, shape, source.levels)
    trained_on = hosts.from_process_0(lambda: held_out.holds(model._trained_on(), given.signatures))
    _report_trained_on(trained_on, config.eval.per_image)
    columns: dict[str, Any] = {"names": np.array(given.names, object)}
    if source.has_whole_pictures:
        whole = WholePictures.of(given.images, source.image_shape, source.levels)
        columns |= whole.columns(np.arange(len(given.images)))
    else:
        columns["images"] = np.stack(given.images)
    split = checked_split("--input", columns, task.source, task.image_spec())

    content = digest([model._variables, given.images, trained_on])
    cache = EvaluationCache(evals, content, scored_by(config.to_dict()), model._hashes)
    likelihoods = Likelihoods(config, task, model._shapes, with_own_bound=True)
    likelihoods.add_to(found := Evaluation(), model._on_devices, split, cache, trained_on)
    subject = {
        "checkpoint": model._checkpoint.location,
        "step": model.step,
        "weights": config.weights,
        "changes": model._changes,
        "input": str(folder.absolute()),
        "split": "input",
        "examples": int(np.sum(~trained_on)),
        "excluded": int(np.sum(trained_on)),
        "seed": config.training.eval_seed,
        "skipped": given.skipped,
    }
    result = keep(evals, subject | found.subject, found)
    cache.remove()
    return result


def _report_trained_on(trained_on: np.ndarray, is_per_image: bool) -> None:
    found = (
        f"{trained_on.sum():,} of the {len(trained_on):,} images, or their twins, were trained on"
    )
    if trained_on.all() and not is_per_image:
        raise UserError(f"{found}, so there is no mean. eval.per_image gives each one's score.")
    if trained_on.all():
        log.warning(f"{found}, so there is no mean. scores.csv has each one's score.")
    elif trained_on.any():
        log.warning(f"{found}. The mean leaves them out.")


def judge(config: ConfigDict, folder: Path) -> dict[str, Any]:
    """Returns the pictures' distances from the config's data."""
    source = build_source(config.data)
    require_pictures(source, "Judging a folder", may_be_paired=True)
    if source.has_whole_pictures:
        raise UserError("Judging a folder takes one size, such as --config.data.image_size=32.")
    images = read_pictures(folder, source.image_shape, source.levels, "--input").images
    if source.image_shape[-1] not in (1, 3):
        raise UserError("Only grey or colour pictures can be judged from a folder.")
    count = min(len(images), config.distances.count or len(images))
    # Not the first by name, which may all be of one class.
    chosen = np.random.RandomState(0).permutation(len(images))[:count]
    validation = (config.data.validation_size, config.data.validation_share)
    dataset = load_dataset(source, {"images": image_spec(source)}, *validation)
    compare = FeatureDistances(config, dataset, source.levels, count)

    def batches() -> Iterator[np.ndarray]:
        with progress("Judging", count, "pictures") as bar:
            for start in range(0, count, _PICTURES_AT_ONCE):
                yield (batch := images[chosen[start : start + _PICTURES_AT_ONCE]])
                bar.advance(len(batch))

    compare.add_to(found := Evaluation(), batches())
    subject = {"input": str(folder.absolute()), "dataset": source.description}
    return subject | found.subject | found.scalars
