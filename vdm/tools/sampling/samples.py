"""Writes a model's samples, or for a paired model each input's draws, their mean and deviation."""

import collections
import hashlib
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from vdm.config.keys import flatten
from vdm.config.modes import SAMPLE_KEYS
from vdm.data import signatures
from vdm.data.given import STEPS_FOLDER, Given
from vdm.data.layout import Layout, npy_bytes
from vdm.errors import UserError
from vdm.evaluation.sampling import joined, sample_steps
from vdm.io import images, storage
from vdm.io.logs import log, progress
from vdm.io.storage import AnyPath
from vdm.model import Model
from vdm.prepare import given
from vdm.runs.identity import Identity
from vdm.runtime import hosts
from vdm.tasks.common import adapters
from vdm.tasks.protocols import Sampling, sampling
from vdm.tasks.task import SampleFiles, SampleRequest, digest, require_pictures
from vdm.tools.sampling.folder import SampleWriter

_PICTURES = ("sample.image", "sample.mask", "sample.reference")
_DEVIATION = "std.npy"  # It is written last, and removed before there are more draws.


def write(model: Model, folder: AnyPath, is_own: bool, is_count_given: bool) -> dict[str, Any]:
    """Writes into `folder` if it `is_own`, and otherwise into one in `folder/samples`."""
    config, task, settings = model.config, sampling(model._task), _settings(model)
    if config.sample.npz:
        require_pictures(task.source, "sample.npz")
        if task.source.levels > 256 or config.data.dataset == "shapes":
            raise UserError("sample.npz is for samples that are 8-bit pictures.")
    ranking = None
    if config.sample.rank_by:
        from vdm.tools.sampling.ranking import Ranking

        ranking = Ranking(config, task.source)
    request = task.sample_brief(model._variables, None)
    count = _count(config.sample, request, is_count_given)
    drawn = {"seed": config.sample.seed, "steps": sample_steps(config, model._task)}
    drawn |= task.describe_samples(drawn["steps"], request)
    contents = [settings.get(f"the content of {key}") for key in _PICTURES]
    _require_same_on_all_hosts(model, [*contents, *request.notes.get("prompt", ())])
    sampler = model._sampler_for(count, None, request, "sample_with_steps")
    writer = SampleWriter(settings, count, lambda i: drawn | request.note(i))
    output, done = hosts.from_process_0(lambda: writer.open(folder, is_own))

    try:
        for first, batch in sampler.numbered(model._on_devices, config.sample.seed, request, done):
            if hosts.is_process_0():
                writer.add(first, _files(task, *batch))
    finally:
        writer.write_index()
    folder, lines = storage.as_path(output), writer.lines()
    summary = {
        "count": count,
        "output": output,
        "step": model.step,
        "already_there": min(done, count),
        "problems": sum("problem" in line for line in lines),
    }
    if hosts.is_process_0():
        if ranking:
            summary["best"] = ranking.write(folder, lines)
        if config.sample.npz:
            summary["npz"] = _write_npz(folder, lines)
        if task.source.layout.manifest.format:
            from vdm.tools.sampling import named  # xarray is slow to import.

            summary["files"] = named.of_samples(model, folder, lines)
    return summary | {"weights": config.weights, **drawn}


def _count(sample: Any, request: SampleRequest, is_given: bool) -> int:
    # Without `sample.label` the labels are every class, which the user hasn't asked for.
    named = (x for name, x in request.fields.items() if name != "labels" or sample.get("label"))
    asked = max(map(len, named), default=0)
    if not is_given:
        return max(sample.count, asked)
    if asked > sample.count:
        log.warning(
            f"sample.count is {sample.count}, so only that many of the {asked} given are used."
        )
    return sample.count


def _write_npz(folder: AnyPath, lines: list[dict[str, Any]]) -> str:
    """ADM's has the pictures as RGB bytes, and then any labels. Its name gives their shape."""
    opened = (Image.open(io.BytesIO((folder / line["file"]).read_bytes())) for line in lines)
    arrays = [np.stack([np.asarray(picture.convert("RGB")) for picture in opened])]
    if "label" in lines[0]:
        arrays.append(np.array([line["label"] for line in lines]))
    path, content = folder / f"samples_{'x'.join(map(str, arrays[0].shape))}.npz", io.BytesIO()
    np.savez(content, *arrays, allow_pickle=False)
    storage.write(path, content.getvalue())
    return str(path)


def _files(task: Sampling, samples: Any, strips: Any) -> Sequence[SampleFiles]:
    each = task.sample_files(samples)
    if strips is not None:
        for sample, strip in zip(each, task.render(strips), strict=True):
            sample.files[f"{STEPS_FOLDER}/{{}}.png"] = images.png_bytes(strip)
    return each


def write_for_inputs(model: Model, parent: AnyPath, is_own: bool) -> dict[str, Any]:
    """Writes a folder of draws for each input of a paired model."""
    config, source, settings = model.config, model._task.source, _settings(model)
    assert source.input_layout is not None
    if not config.sample.image:
        raise UserError("A paired model draws for inputs. Name them with --input.")
    inputs = source.given.examples(config.sample.image, source.input_layout, "inputs")
    _require_same_on_all_hosts(model, inputs.names)
    if not is_own:  # The same command finds the same folder, and carries on there.
        name = hashlib.sha256(storage.json_line(settings).encode()).hexdigest()[:8]
        parent = parent / "samples" / hosts.broadcast(f"step={model.step}-{name}")
    del settings["sample.image"]  # An input's draws depend on its content alone.

    folders, already_there = [parent / name for name in _folder_names(inputs.names)], 0
    with progress("Drawing", len(folders), "inputs") as bar:
        for number, folder in enumerate(folders):
            already_there += not _draw_for(model, inputs.one(number), settings, folder)
            bar.advance(1)
    summary = {"inputs": len(folders), "per_input": config.sample.per_input}
    summary |= {"output": str(parent), "step": model.step, "already_there": already_there}
    if source.layout.manifest.format and hosts.is_process_0():
        from vdm.tools.sampling import named  # xarray is slow to import.

        numbered = [f"{number:05d}.npy" for number in range(config.sample.per_input)]
        each = [[folder / name for name in numbered] for folder in folders]
        summary["files"] = named.for_inputs(
            source.layout, source.input_layout, inputs, each, parent
        )
    return summary | {"weights": config.weights}


def _draw_for(model: Model, one: Given, settings: dict[str, Any], folder: AnyPath) -> bool:
    """Returns whether anything was left to draw. The draws depend on no other input."""
    task, count = sampling(model._task), model.config.sample.per_input
    assert task.source.input_layout is not None
    values = task.source.input_layout.in_user_order(np.array(one.examples))
    content = signatures.digest(np.ascontiguousarray(values, float).tobytes())
    request = task.sample_brief(model._variables, None, inputs=one)
    seed = (model.config.sample.seed + content) % 2**31
    own = settings | {"the input's content": content}
    writer = SampleWriter(own, count, lambda _: {"seed": seed, "input": one.names[0]})
    _, done = hosts.from_process_0(lambda: writer.open(folder, is_own=True))
    if done >= count and hosts.from_process_0((folder / _DEVIATION).is_file):
        return False
    sampler = model._sampler_for(max(count, done), None, request)
    draws = joined(sampler(model._on_devices, seed, request))

    def save() -> None:
        (folder / _DEVIATION).unlink(missing_ok=True)
        writer.add(0, task.sample_files(draws))
        writer.write_index()
        for file, data in _moments(task.source.layout, draws).items():
            storage.write(folder / file, data)

    hosts.from_process_0(save)
    return True


def _moments(layout: Layout, draws: np.ndarray) -> dict[str, bytes]:
    mean = draws.mean(axis=0, keepdims=True, dtype=float)
    deviation = draws.std(axis=0, keepdims=True, dtype=float, ddof=min(1, len(draws) - 1))
    found = {name.format("mean"): data for name, data in layout.files(mean)[0].items()}
    found["mean.npy"] = npy_bytes(layout.to_user(mean, is_rounded=False)[0])
    found["previews/std.png"] = images.png_bytes(images.of_measurements(deviation)[0])
    return found | {_DEVIATION: npy_bytes(layout.to_user(deviation, is_rounded=False)[0])}


def _folder_names(names: list[str]) -> list[str]:
    """Returns the inputs' names without their endings, unless two would then be the same."""
    plain = [re.sub(r"[:\[]", "-", name).replace("]", "") for name in names]
    short = [re.sub(r"\.\w+(\.gz)?(?=-[^/.]*$|$)", "", name) for name in plain]
    counts = collections.Counter(short)
    return [name if counts[name] == 1 else whole for name, whole in zip(short, plain, strict=True)]


def _settings(model: Model) -> dict[str, Any]:
    """Returns all that a sample depends on. The mode's own keys say only how many are kept."""
    keys, source = flatten(model.config.to_dict(), model._schema), model._task.source
    settings = {
        key: value
        for key, value in keys.items()
        if key.startswith(("model.", "sample.")) and key not in (*SAMPLE_KEYS, "sample.per_input")
    }
    if keys.get("sample.adapter"):
        settings["the adapters' content"] = digest(model._variables.frozen[adapters.LOADED])
    for key in _PICTURES:
        if keys.get(key) and not source.input_layout:
            content = given.digest(keys[key], key, source.layout.is_picture)
            settings[f"the content of {key}"] = content
    settings |= {f"the file that {key} names": x for key, x in model._hashes.items()}
    settings["the data's shape and levels"] = (*source.image_shape, source.levels)
    if first := model._first_stage:
        settings["the first stage"] = (first._checkpoint.id.partition("@")[0], first.step)
    settings |= {"step": model.step, "weights": model.config.weights}
    return settings | {"checkpoint": model._checkpoint.id.partition("@")[0]}


def _require_same_on_all_hosts(model: Model, inputs: Sequence[Any]) -> None:
    identity = Identity(model.config.to_dict(), model._schema, model._hashes, ascii(inputs))
    identity.require_same_on_all_hosts()
