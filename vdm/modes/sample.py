"""`--mode=sample`: a folder of pictures, and `samples.jsonl` to say how each was drawn."""

import json
from collections.abc import Sequence
from typing import Any

from vdm import files, images, storage
from vdm.config.loading import flatten
from vdm.data import pictures
from vdm.evaluation.album import Album
from vdm.evaluation.ranking import Ranking
from vdm.evaluation.sampling import sample_steps
from vdm.logs import log
from vdm.model import Model
from vdm.modes.request import Request
from vdm.runs.identity import Identity
from vdm.tasks import adapters
from vdm.tasks.task import SampleFiles, Task, digest
from vdm.training import hosts

_PICTURES = ("sample.image", "sample.mask", "sample.reference")


def run(request: Request) -> dict[str, Any]:
    assert request.checkpoint is not None
    config, count = request.config, request.config.sample.count
    folder = request.results_dir()
    model = Model(config, request.checkpoint, request.trust_code, request.workdir)._drawing
    task, brief = model._task, model._task.sample_brief(model._variables, None)
    if (asked := max(map(len, brief.fields.values()), default=0)) > count:
        log.warning(f"sample.count is {count}, so only that many of the {asked} given are used.")
    drawn = {"seed": config.sample.seed, "steps": sample_steps(config, task)}
    settings = _settings(model) | {"checkpoint": request.checkpoint.id.partition("@")[0]}
    given = ascii([settings.get(f"the content of {key}") for key in _PICTURES])
    given += ascii(list(brief.notes.get("prompt", ())))
    Identity(config.to_dict(), model._schema, model._hashes, given).require_same_on_all_hosts()
    sampler = model._sampler_for(count, None, brief, with_steps=True)
    ranking = Ranking(config, task.source) if config.sample.rank_by else None
    album = Album(json.loads(files.json_line(settings)), count, lambda i: drawn | brief.note(i))
    output, done = hosts.from_leader(lambda: album.open(folder, is_own=bool(request.output)))

    try:
        for first, batch in sampler.numbered(model._on_devices, config.sample.seed, brief, done):
            if hosts.is_leader():
                album.add(first, _files(task, *batch))
    finally:
        album.write_index()
    summary = {
        "count": count,
        "output": output,
        "step": model.step,
        "already_there": min(done, count),
        "problems": sum("problem" in line for line in album.lines()),
    }
    if ranking and hosts.is_leader():
        summary["best"] = ranking.write(storage.place(output), album.lines())
    return summary | {"weights": config.weights, **drawn}


def _files(task: Task, samples: Any, strips: Any) -> Sequence[SampleFiles]:
    each = task.sample_files(samples)
    for sample, strip in zip(each, task.render(strips), strict=True) if strips is not None else ():
        sample.files[f"{pictures.STEPS_FOLDER}/{{}}.png"] = images.png_bytes(strip)
    return each


def _settings(model: Model) -> dict[str, Any]:
    """All that the samples depend on, beside the checkpoint."""
    keys, source = flatten(model.config.to_dict(), model._schema), model._task.source
    settings = {key: x for key, x in keys.items() if key.startswith(("model.", "sample."))}
    for key in ("sample.count", "sample.rank_by", "sample.keep_best"):
        del settings[key]
    if keys.get("sample.adapter"):
        settings["the adapters' content"] = digest(model._variables.frozen[adapters.LOADED])
    for key in filter(keys.get, _PICTURES):
        settings[f"the content of {key}"] = pictures.digest(keys[key], key)
    settings |= {f"the file that {key} names": x for key, x in model._hashes.items()}
    settings["the data's shape and levels"] = (*source.image_shape, source.levels)
    if first := model._first_stage:
        settings["the first stage"] = (first._checkpoint.id.partition("@")[0], first.step)
    return settings | {"step": model.step, "weights": model.config.weights}
