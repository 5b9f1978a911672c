"""`--mode=sample`: a folder of pictures, and `samples.jsonl` to say how each was drawn."""

import json
from typing import Any

import jax

from vdm.config.loading import flatten
from vdm.evaluation.album import Album
from vdm.evaluation.sampling import sample_steps
from vdm.model import Model
from vdm.modes.request import Request
from vdm.training import hosts


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    config, count = request.config, request.config.sample.count
    folder = request.results_dir()
    model = Model(config, request.checkpoint)
    task, brief = model._task, model._task.sample_brief(model._variables, None)
    sampler = model._sampler_for(count, None, brief, with_steps=True)
    drawn = {"seed": config.sample.seed, "steps": sample_steps(config, task)}

    keys = flatten(config.to_dict(), model._schema)
    settings = {key: x for key, x in keys.items() if key.startswith(("model.", "sample."))}
    del settings["sample.count"]
    settings |= {"checkpoint": request.checkpoint.id.partition("@")[0], "step": model.step}
    settings["weights"] = config.weights
    album = Album(json.loads(json.dumps(settings)), count, lambda i: drawn | brief.note(i))
    output, done = hosts.from_leader(lambda: album.open(folder, is_own=bool(request.output)))

    try:
        for first, batch in sampler.numbered(model._on_devices, config.sample.seed, brief, done):
            if hosts.is_leader():
                album.add(first, *jax.tree.map(task.render, batch))
    finally:
        album.write_index()
    summary = {
        "count": count,
        "output": output,
        "step": model.step,
        "already_there": min(done, count),
    }
    return summary | {"weights": config.weights, **drawn}
