"""`--mode=sample`: a folder of pictures, and `samples.jsonl` to say how each was drawn."""

import itertools
import json
import time
from typing import Any

from vdm import files, images
from vdm.errors import UserError
from vdm.evaluation.sampling import sample_steps
from vdm.model import Model
from vdm.modes.request import Request


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    config, folder = request.config, request.results_dir()
    if request.output and any((folder / name).exists() for name in ("samples.jsonl", "00000.png")):
        raise UserError(f"{folder} already holds samples. Choose another --output.")
    model = Model(config, request.checkpoint)
    batches = model._sample_batches(config.sample.count)
    drawn = {"seed": config.sample.seed, "steps": sample_steps(config, model._task)}

    if not request.output:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-step={model.step}"
        folder = files.new_dir(folder / "samples" / name)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "samples.jsonl").open("w", encoding="utf-8", buffering=1) as index:
        pictures = itertools.chain.from_iterable(map(model._task.render, batches))
        for number, picture in enumerate(pictures):
            name = f"{number:05d}.png"
            (folder / name).write_bytes(images.png_bytes(picture))
            index.write(json.dumps({"file": name, **drawn}) + "\n")
    summary = {"count": config.sample.count, "output": str(folder), "step": model.step}
    return summary | {"weights": config.weights, **drawn}
