"""`--mode=eval`: a checkpoint's loss on a whole split, or a folder's distance from the data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vdm.data import pictures
from vdm.data.dataset import load_dataset
from vdm.data.sources import build_source
from vdm.errors import UserError
from vdm.evaluation.judge import Judge
from vdm.experiment import Experiment
from vdm.modes.request import Request
from vdm.progress import progress
from vdm.tasks import pixels

_PICTURES_AT_ONCE = 64


def run(request: Request) -> dict[str, Any]:
    if request.input:
        return _of_folder(request, Path(request.input).expanduser().absolute())
    assert request.checkpoint is not None
    if "training.num_steps_eval" not in request.overrides:
        request.config.training.num_steps_eval = 0
    return Experiment(request.config).evaluate(request.results_dir(), request.checkpoint)


def _of_folder(request: Request, folder: Path) -> dict[str, Any]:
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
    return {"input": str(folder), "dataset": source.description, **judge.subject, **figures}
