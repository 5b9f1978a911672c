"""`--mode=eval`: a checkpoint's figures on a split or on a folder, or a folder's distance from the
data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vdm import following
from vdm.data import pictures
from vdm.data.dataset import checked_split, load_dataset
from vdm.data.sources import build_source
from vdm.errors import UserError
from vdm.evaluation import results
from vdm.evaluation.journal import Journal, scored_by
from vdm.evaluation.judge import Judge
from vdm.evaluation.likelihoods import Likelihoods
from vdm.experiment import Experiment
from vdm.model import Model
from vdm.modes.request import Request
from vdm.progress import progress
from vdm.tasks import adapters, pixels
from vdm.tasks.likelihood import with_density
from vdm.tasks.task import digest

_PICTURES_AT_ONCE = 64


def run(request: Request) -> dict[str, Any]:
    config, checkpoint = request.config, request.checkpoint
    if request.input:
        is_judging = checkpoint is None or "distances.count" in request.overrides
        return (_judged if is_judging else _scored)(request, Path(request.input).expanduser())
    assert checkpoint is not None
    if "training.num_steps_eval" not in request.overrides:
        config.training.num_steps_eval = 0
    assessment, evals = Experiment(config)._assessment(), request.results_dir() / "evals"
    if config.eval.checkpoints == "one":
        return assessment(checkpoint, evals)
    return following.evaluate_each(assessment, checkpoint, evals)


def _scored(request: Request, folder: Path) -> dict[str, Any]:
    """Needs none of the model's own data."""
    config, checkpoint = request.config, request.checkpoint
    assert checkpoint is not None
    adapters.require_none_named(config)
    if "eval.per_image" not in request.overrides:
        config.eval.per_image = True
    evals, model = request.results_dir() / "evals", Model(config, checkpoint, request.trust_code)
    task = with_density(model._task, "Scoring a folder")
    names, images, skipped = pictures.usable(folder, task.source.image_shape, task.source.levels)
    columns = {"names": np.array(names, object), "images": images}
    split = checked_split("--input", columns, task.source, task.image_spec())

    journal = Journal(
        evals, digest([model._variables, images]), scored_by(config.to_dict()), model._hashes
    )
    found = Likelihoods(task, model._shapes, with_own_bound=True)(model._on_devices, split, journal)
    result = {"checkpoint": checkpoint.location, "step": model.step, "weights": config.weights}
    result["changes"] = model._changes
    result |= {"input": str(folder.absolute()), "split": "input", "examples": len(split)}
    result |= {"seed": config.training.eval_seed, "skipped": skipped}
    result = results.keep(evals, result | found.scalars | found.facts, {}, found.files)
    journal.remove()
    return result


def _judged(request: Request, folder: Path) -> dict[str, Any]:
    if request.output:
        raise UserError("Judging a folder writes no file, so it takes no --output.")
    config, source = request.config, build_source(request.config.data)
    images = pictures.read(folder, source.image_shape, source.levels, "--input").images
    if source.image_shape[-1] not in (1, 3):
        raise UserError("Only grey or colour pictures can be judged from a folder.")
    count = min(len(images), config.distances.count or len(images))
    # Not the first by name, which may all be of one class.
    chosen = np.random.RandomState(0).permutation(len(images))[:count]
    dataset = load_dataset(source, {"images": pixels.spec(source)}, config.data.validation_size)
    judge = Judge(config, dataset, source.levels, count)

    def batches() -> Iterator[np.ndarray]:
        with progress("Judging", count, "pictures") as bar:
            for start in range(0, count, _PICTURES_AT_ONCE):
                yield (batch := images[chosen[start : start + _PICTURES_AT_ONCE]])
                bar.advance(len(batch))

    figures = {f"eval_{name}": value for name, value in judge(batches()).items()}
    subject = {"input": str(folder.absolute()), "dataset": source.description}
    return subject | judge.subject | figures
