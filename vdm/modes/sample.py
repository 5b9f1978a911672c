"""`--mode=sample`: a folder of pictures, and `samples.jsonl` to say how each was drawn."""

import itertools
import json
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from vdm import images, storage
from vdm.evaluation.sampling import sample_steps
from vdm.model import Model
from vdm.modes.request import Request
from vdm.storage import Place
from vdm.training import hosts


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    config = request.config
    folder = request.results_dir(must_not_hold=("samples.jsonl", "00000.png"), what="samples")
    model = Model(config, request.checkpoint)
    batches = model._sample_batches(config.sample.count)
    drawn = {"seed": config.sample.seed, "steps": sample_steps(config, model._task)}

    if hosts.is_leader():
        if not request.output:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-step={model.step}"
            folder = storage.new_dir(folder / "samples" / name)
        _write(folder, map(model._task.render, batches), drawn)
    else:
        for _ in batches:
            pass
    summary = {"count": config.sample.count, "output": str(folder), "step": model.step}
    return summary | {"weights": config.weights, **drawn}


def _write(folder: Place, batches: Iterable[np.ndarray], drawn: dict[str, Any]) -> None:
    """Batch by batch, so that what has been drawn outlasts an interruption."""
    index, numbers = "", itertools.count()
    for pictures in batches:
        for picture in pictures:
            name = f"{next(numbers):05d}.png"
            storage.write(folder / name, images.png_bytes(picture), durable=False)
            index += json.dumps({"file": name, **drawn}) + "\n"
        storage.write(folder / "samples.jsonl", index.encode())
